#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <random>
#include <thread>
#include <vector>

#include "base/error.h"
#include "kernels/tiers.h"
#include "moe/expert_weights.h"

namespace kt::bench {

struct Model {
  const char* name;
  Index hidden;
  Index intermediate;
  Index rows;  // of an expert, on average
};

inline constexpr std::array kModels{
    Model{"qwen3-30b-512", 2048, 768, 32},         Model{"qwen3-30b-2048", 2048, 768, 128},
    Model{"deepseek-v2-lite-512", 2048, 1408, 48}, Model{"deepseek-v3-512", 7168, 2048, 16},
    Model{"mixtral-256", 4096, 14336, 64},
};

// Enough experts that each projection's weights are several times any last-level cache that two cores share.
inline Index expert_count(const Model& model) {
  constexpr Index kBytes = Index{200} << 20;
  return ceil_div(kBytes, model.hidden * model.intermediate * size_of(DType::kBf16));
}

// Small signed values, from a pattern that repeats.
class Tensor {
 public:
  Tensor(DType type, std::initializer_list<Index> shape) : view_(View::dense(nullptr, type, shape)) {
    constexpr Index kPeriod = 4099;
    const Index size = view_.shape[0] * view_.stride[0];
    memory_ = Pages(size * size_of(type));
    view_.data = memory_.data();
    if (type == DType::kI64) return;
    std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed)
    std::vector<float> pattern(kPeriod);
    for (float& value : pattern) value = std::normal_distribution<float>(0, 0.03F)(random);
    for (Index first = 0; first < size; first += kPeriod) {
      const Index count = lesser(kPeriod, size - first);
      active_tier().copy({pattern.data()}, view_.rows().from(0, first), 1, count, count, 1);
    }
  }

  const View& view() const { return view_; }

 private:
  View view_;
  Pages memory_;
};

inline void fill(ExpertWeights& weights, Projection projection, const Tensor& matrix) {
  for (Index expert = 0; expert < weights.shape().experts; ++expert) weights.store(expert, projection, matrix.view());
}

inline Tensor matrix_for(const ExpertShape& shape, Projection projection) {
  return {DType::kBf16, {shape.out(projection), shape.in(projection)}};
}

inline benchmark::Counter rate(Index amount) {
  return {static_cast<double>(amount), benchmark::Counter::kIsIterationInvariantRate};
}

template <class Body>
void add(const std::string& name, const Body& body) {
  benchmark::RegisterBenchmark(name.c_str(), body)->UseRealTime()->Unit(benchmark::kMillisecond);
}

// For a body that calls `take_turns`.
template <class Body>
void add_race(const std::string& name, const Body& body) {
  constexpr int kTurns = 15;
  benchmark::RegisterBenchmark(name.c_str(), body)->UseManualTime()->Iterations(kTurns)->Unit(benchmark::kMillisecond);
}

// It first lets the other contestant's spinning threads park.
double seconds_of(const auto& run) {
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  const auto start = std::chrono::steady_clock::now();
  run();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Times `ours`. The two take turns, so that noise hits both alike, and `speedup` is the median of their ratios.
void take_turns(benchmark::State& state, const auto& ours, const auto& other) {
  other();
  ours();
  std::vector<double> speedups;
  for ([[maybe_unused]] auto iteration : state) {
    const double seconds = seconds_of(ours);
    state.SetIterationTime(seconds);
    speedups.push_back(seconds_of(other) / seconds);
  }
  std::ranges::sort(speedups);
  state.counters["speedup"] = speedups[speedups.size() / 2];
}

inline int run(int argc, char** argv, void (*register_all)()) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  register_all();
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}

}  // namespace kt::bench
