// The delta rule on every tier and stand-in. tests/python/dense compares it with its definition.
#include <cmath>
#include <deque>
#include <numeric>
#include <random>

#include "dense/delta_rule.h"
#include "kernels/portable/tier.h"
#include "support/tiers.h"

namespace kt::test {
namespace {

// One past a saved state, and so ending in a chunk of one token.
constexpr Index kLength = delta::kSavedEvery + 1;
constexpr Index kKeyHeads = 2;
constexpr Index kValueHeads = 4;
constexpr Index kKeyWidth = 16;
constexpr Index kValueWidth = 48;
constexpr Index kTaps = 4;

// A forward and a backward. Every instance has the same inputs, each in an allocation of exactly its size.
class DeltaStep {
 public:
  DeltaStep(const Kernels& tier, int threads) {  // NOLINT(bugprone-random-generator-seed)
    const delta::Call call{tensors(1), delta::Gate::kSilu, 1e-6F, states()};
    const View grad_output = heads(2 * kValueWidth);
    const View grad_final_state = states();
    first_result_ = memory_.size();
    const View output = heads(2 * kValueWidth);
    const View final_state = states();
    const auto runtime = Runtime::get({threads, 1, {}});
    delta::forward(*runtime, tier, call, output, final_state);
    delta::backward(*runtime, tier, call, grad_output, grad_final_state, tensors(kKeyHeads));
  }

  // The largest of the results' relative errors.
  double distance_from(const DeltaStep& other) const {
    double largest = 0;
    for (std::size_t i = first_result_; i < memory_.size(); ++i) {
      const std::vector<float>& wanted = other.memory_[i];
      const double error = std::inner_product(wanted.begin(), wanted.end(), memory_[i].begin(), 0.0, std::plus(),
                                              [](double a, double b) { return (a - b) * (a - b); });
      const double relative = std::sqrt(error / std::inner_product(wanted.begin(), wanted.end(), wanted.begin(), 0.0));
      if (std::isnan(relative)) return relative;
      largest = std::max(largest, relative);
    }
    return largest;
  }

 private:
  View drawn(std::initializer_list<Index> shape, float least = -1, float most = 1) {
    std::vector<float>& values =
        memory_.emplace_back(std::reduce(shape.begin(), shape.end(), Index{1}, std::multiplies()));
    for (float& value : values) value = std::uniform_real_distribution(least, most)(source_);
    return View::dense(values.data(), DType::kF32, shape);
  }

  View heads(Index width) { return drawn({kLength, kKeyHeads, width}); }
  View states() { return drawn({kValueHeads, kKeyWidth, kValueWidth}); }

  delta::Tensors tensors(Index norm_weights) {
    constexpr Index kChannels = 2 * kKeyHeads * kKeyWidth + kValueHeads * kValueWidth;
    return {heads(kKeyWidth),
            heads(kKeyWidth),
            heads(2 * kValueWidth),
            heads(2 * kValueWidth),
            drawn({1, kLength, kValueHeads}, -0.1F, 0),
            drawn({1, kLength, kValueHeads}, 0, 1),
            drawn({1, kTaps, kChannels}),
            drawn({norm_weights, kValueWidth}),
            drawn({1, kTaps - 1, kChannels}),
            states()};
  }

  std::minstd_rand source_;  // NOLINT(bugprone-random-generator-seed): the same inputs each time
  std::deque<std::vector<float>> memory_;
  std::size_t first_result_ = 0;
};

class DeltaRule : public TierTest {};

TEST_P(DeltaRule, AgreesWithThePortableTierAndHasTheSameBitsOnAnyThreads) {
  const DeltaStep alone(tier(), 1);
  EXPECT_LT(alone.distance_from(DeltaStep(kPortableKernels, 1)), 1e-4);
  EXPECT_EQ(alone.distance_from(DeltaStep(tier(), 3)), 0);
}

KT_FOR_EVERY_TIER(DeltaRule);

}  // namespace
}  // namespace kt::test
