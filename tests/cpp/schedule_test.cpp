#include "moe/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <queue>
#include <random>

#include "kernels/table.h"

namespace kt {
namespace {

std::vector<Index> offsets_of(const std::vector<Index>& rows_of_expert) {
  std::vector<Index> offsets(rows_of_expert.size() + 1);
  std::partial_sum(rows_of_expert.begin(), rows_of_expert.end(), offsets.begin() + 1);
  return offsets;
}

TEST(Schedule, WavesAndTasksCoverEveryRowAndPanelOnce) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto below = [&](Index bound) { return static_cast<Index>(random() % bound); };
  for (int trial = 0; trial < 60; ++trial) {
    std::vector<Index> rows(1 + below(12));
    for (Index& count : rows) count = below(3) == 0 ? 0 : below(below(4) == 0 ? 1500 : 60);
    const std::vector<Index> offsets = offsets_of(rows);
    const Index capacity = kRowBlock + below(600);
    const Index panels = 2 + below(6);
    std::vector<int> visits(offsets.back() * panels);
    for (const Wave& wave : cut_waves(offsets, capacity)) {
      ASSERT_LE(wave.rows.size(), capacity);
      for (const auto& queue : cut_stage(wave, {{{0, 1}, 512}, {{1, panels}, 512}}, 1 + below(100))) {
        for (const Task& task : queue) {
          ASSERT_TRUE(task.rows.size() >= std::min<Index>(8, rows[task.item] % kRowBlock) &&
                      task.rows.size() <= kRowBlock);
          ASSERT_TRUE(task.rows.begin >= offsets[task.item] && task.rows.end <= offsets[task.item + 1]);
          ASSERT_TRUE(task.rows.begin >= wave.rows.begin && task.rows.end <= wave.rows.end);
          for (Index row = task.rows.begin; row < task.rows.end; ++row) {
            for (Index panel = task.panels.begin; panel < task.panels.end; ++panel) ++visits[row * panels + panel];
          }
        }
      }
    }
    ASSERT_EQ(std::ranges::count(visits, 1), std::ssize(visits));
  }
}

// Replays a stage through the real dispatcher, with tasks that take their modelled time, and returns how long it lasts.
double replay(const Queues& queues, const std::vector<PoolWork>& work, int threads, double& busy) {
  using Free = std::pair<double, int>;  // when, and in which pool
  std::priority_queue<Free, std::vector<Free>, std::greater<>> workers;
  for (int thread = 0; thread < threads; ++thread) workers.emplace(0, thread % queues.size());
  Dispatcher dispatcher(queues);
  double end = 0;
  while (const Task* task = dispatcher.take(workers.top().second)) {
    const auto [start, pool] = workers.top();
    const auto seconds = static_cast<double>(cost_of(*task) * work[task->pool].depth);
    workers.pop();
    workers.emplace(start + seconds, pool);
    busy += seconds;
    end = std::max(end, start + seconds);
  }
  return end;
}

struct Model {
  const char* name;
  Index experts, top_k, hidden, intermediate, tokens;
};

// The stages of one direction: two that go by rows, with rank-16 adapters, and two that stream weights.
double idle_share(const Model& model, const std::vector<Index>& rows, int threads, Index pools) {
  // About what a backward gets from 96 MiB with FP32 operands, which gives the smallest waves.
  const Index capacity = (Index{96} << 20) / (8 * model.hidden + 12 * model.intermediate);
  std::vector<PoolWork> inward;
  std::vector<PoolWork> outward;
  for (Index pool = 0; pool < pools; ++pool) {
    const Range slice = Range{0, model.intermediate / kPanel}.part(pool, pools);
    inward.push_back({slice, 2 * model.hidden});
    outward.push_back({{0, model.hidden / kPanel}, slice.size() * kPanel});
  }
  const std::vector<std::vector<PoolWork>> stages{
      {{{0, 1}, model.hidden}}, inward, {{{0, 1}, model.intermediate}}, outward};
  double busy = 0;
  double elapsed = 0;
  for (const Wave& wave : cut_waves(offsets_of(rows), capacity)) {
    for (const auto& work : stages) elapsed += replay(cut_stage(wave, work, threads), work, threads, busy);
  }
  return 1 - busy / (elapsed * threads);
}

// Expert e's share of the slots follows 1 / (e + 1)^skew.
std::vector<Index> route(const Model& model, double skew, bool hottest_last) {
  std::vector<double> weights(model.experts);
  for (Index e = 0; e < model.experts; ++e) weights[e] = std::pow(static_cast<double>(e + 1), -skew);
  const double scale = static_cast<double>(model.tokens * model.top_k) / std::reduce(weights.begin(), weights.end());
  std::vector<Index> rows(model.experts);
  std::ranges::transform(weights, rows.begin(), [scale](double weight) { return std::lround(weight * scale); });
  if (hottest_last) std::ranges::reverse(rows);
  return rows;
}

TEST(Schedule, NinetySixSimulatedWorkersAreAtMostATenthIdle) {
  for (const Model& model : {Model{"qwen3-30b", 128, 8, 2048, 768, 512}, Model{"qwen3-30b", 128, 8, 2048, 768, 2048},
                             Model{"deepseek-v2-lite", 64, 6, 2048, 1408, 512},
                             Model{"deepseek-v3", 256, 8, 7168, 2048, 512}, Model{"mixtral", 8, 2, 4096, 14336, 256}}) {
    std::printf("%-17s %4ld tokens, worst idle share:", model.name, model.tokens);
    for (const auto& [routing, skew] : {std::pair{"even", 0.0}, {"skewed", 1.0}, {"one expert", 100.0}}) {
      double worst = 0;
      for (const Index pools : {1, 2}) {
        for (const bool hottest_last : {false, true}) {
          worst = std::max(worst, idle_share(model, route(model, skew, hottest_last), 96, pools));
        }
      }
      std::printf("  %s %.3f", routing, worst);
      EXPECT_LE(worst, 0.10) << model.name << ", " << routing;
    }
    std::printf("\n");
  }
}

}  // namespace
}  // namespace kt
