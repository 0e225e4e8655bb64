#include "moe/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "base/error.h"
#include "support/step.h"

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

// A worker on each of 96 cores, on so many nodes.
std::vector<int> cores_on(int nodes) { return std::vector(nodes, 96 / nodes); }

constexpr test::ModelSizes kModels[] = {
    {"Qwen3-30B-A3B", 48, 2048, 151936, {128, 8, 768}, {32, 4, 128}},
    {"Qwen3.5-35B-A3B", 40, 2048, 248320, {256, 8, 512, 512}, {16, 2, 256, 256, true}, {30, 16, 32, 128}},
    {"Qwen3.5-397B-A17B", 60, 4096, 248320, {512, 10, 1024, 1024}, {32, 2, 256, 256, true}, {45, 16, 64, 128}},
    {"DeepSeek-V3", 61, 7168, 129280, {256, 8, 2048, 2048}, {128, 128, 192, 128, false, 1536, 512, 64}, {}, 3, 18432}};

std::string describe_stages(const test::Simulation& simulation) {
  const test::Usage total = simulation.total();
  const auto share = [&](double seconds) { return std::lround(1000 * seconds / (total.busy + total.idle)); };
  std::string text;
  for (const auto& [name, stage] : simulation.stages())
    text += concat(name, ": ", share(stage.busy), " thousandths of the step busy, ", share(stage.idle), " idle\n");
  return text;
}

// Tasks that are cut finer read their operands more often, which counts as work. Slow memory would thus hide idleness.
constexpr test::Costs kCosts[] = {{300e9, 5e9}, {300e9, 25e9}};

// It prints the idle share, and how many times as fast as one worker they are.
TEST(Schedule, NinetySixSimulatedWorkersAreIdleForAtMostATenthOfAStep) {
  for (const test::Costs& costs : kCosts) {
    for (const test::ModelSizes& model : kModels) {
      test::Simulation alone({1}, costs);
      simulate_step(alone, model, 4096, 0.5);
      std::printf("%2.0f GB/s %-18s", costs.bytes / 1e9, model.name);
      for (const int nodes : {1, 2, 8}) {
        test::Simulation simulation(cores_on(nodes), costs);
        simulate_step(simulation, model, 4096, 0.5);
        const test::Usage total = simulation.total();
        std::printf("  nodes %d: %4.1f%% %2.0fx", nodes, 100 * total.idle_share(),
                    96 * alone.total().busy / (total.busy + total.idle));
        EXPECT_LE(total.idle_share(), 0.10) << model.name << " on " << nodes << " nodes\n"
                                            << describe_stages(simulation);
      }
      std::printf("\n");
    }
  }
}

TEST(Schedule, PoolsOfUnequalSizesHelpEachOther) {
  test::Simulation simulation({64, 24, 8}, kCosts[0]);
  simulate_step(simulation, kModels[0], 4096, 0.5);
  EXPECT_LE(simulation.total().idle_share(), 0.10) << describe_stages(simulation);
}

// This is about the sizes of the tasks alone, so handing them out is free.
TEST(Schedule, AShortBatchKeepsNinetySixWorkersBusyInTheExpertsWhateverTheRouting) {
  const std::pair<Index, test::ExpertSizes> layers[] = {
      {2048, {128, 8, 768}}, {2048, {64, 6, 1408}}, {7168, {256, 8, 2048}}, {4096, {8, 2, 14336}}};
  for (const auto& [hidden, experts] : layers) {
    for (const double skew : {0.0, 1.0, -1.0, 100.0}) {
      for (const int nodes : {1, 2}) {
        test::Simulation simulation(cores_on(nodes), {kCosts[1].flops, kCosts[1].bytes, 0, 0, 0});
        simulate_experts(simulation, hidden, experts, 512, skew);
        EXPECT_LE(simulation.total().idle_share(), 0.10) << experts.count << " experts, skew " << skew << "\n"
                                                         << describe_stages(simulation);
      }
    }
  }
}

}  // namespace
}  // namespace kt
