// The scan on every tier and stand-in. tests/python/dense compares it with its definition.
#include "dense/scan.h"

#include <cmath>
#include <deque>
#include <numeric>
#include <random>

#include "kernels/portable/tier.h"
#include "support/tiers.h"

namespace kt::test {
namespace {

// One past a saved state, and so ending in a chunk of one token. In a relay, the middle segment has two neighbours.
constexpr Index kSaved = 2;
constexpr Index kLength = kSaved * scan::kSavedEvery + 1;
constexpr Index kSlices = 2;
constexpr Index kKeyWidth = 16;
constexpr Index kValueWidth = 48;
constexpr Index kTaps = 4;

struct Form {
  scan::Rule rule;
  Index key_heads;
  Index group;
  bool decays_by_channel;
};

constexpr Form kForms[] = {
    {scan::Rule::kDelta, kSlices, 2, false}, {scan::Rule::kDelta, kSlices, 1, true}, {scan::Rule::kMamba, 1, 2, false}};

// A forward and a backward. Every instance has the same inputs, each in an allocation of exactly its size.
class ScanStep {
 public:
  ScanStep(const Form& form, const Kernels& tier, int threads)  // NOLINT(bugprone-random-generator-seed)
      : form_(form) {
    const scan::Call call{tensors(form.key_heads, 1), form.rule, scan::Gate::kSilu, 1e-6F, states(kSaved)};
    const View grad_output = values();
    const View grad_final_state = states();
    first_result_ = memory_.size();
    const View output = values();
    const View final_state = states();
    const auto runtime = Runtime::get({threads, 1, {}});
    scan::forward(*runtime, tier, call, output, final_state);
    scan::backward(*runtime, tier, call, grad_output, grad_final_state, tensors(kSlices, kSlices));
  }

  // The largest of the results' relative errors.
  double distance_from(const ScanStep& other) const {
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

  bool is_mamba() const { return form_.rule == scan::Rule::kMamba; }
  Index value_heads() const { return kSlices * form_.group; }
  View values() { return drawn({kLength, kSlices, form_.group * kValueWidth}); }
  View states(Index count = 1) {
    const Index heads = count * value_heads();
    return is_mamba() ? drawn({heads, kValueWidth, kKeyWidth}) : drawn({heads, kKeyWidth, kValueWidth});
  }

  scan::Tensors tensors(Index key_heads, Index norm_weights) {
    const Index channels = 2 * key_heads * kKeyWidth + value_heads() * kValueWidth;
    const bool by_channel = form_.decays_by_channel;
    return {.query = drawn({kLength, key_heads, kKeyWidth}),
            .key = drawn({kLength, key_heads, kKeyWidth}),
            .value = values(),
            .gate = values(),
            .channel_decay = by_channel ? drawn({kLength, kSlices, kKeyWidth}, -4, 4) : View{},
            .log_decay = by_channel ? View{} : drawn({1, kLength, value_heads()}, -0.1F, 0),
            .beta = drawn({1, kLength, value_heads()}, 0, 1),
            .taps = drawn({1, kTaps, channels}),
            .bias = is_mamba() ? drawn({1, 1, channels}) : View{},
            .decay_weights = by_channel ? drawn({1, 2, kSlices * kKeyWidth}, -1, 0) : View{},
            .skip = is_mamba() ? drawn({1, value_heads()}) : View{},
            .norm_weight = is_mamba() ? View{} : drawn({norm_weights, kValueWidth}),
            .history = drawn({1, kTaps - 1, channels}),
            .state = states()};
  }

  Form form_;
  std::minstd_rand source_;  // NOLINT(bugprone-random-generator-seed): the same inputs each time
  std::deque<std::vector<float>> memory_;
  std::size_t first_result_ = 0;
};

class Scan : public TierTest {};

TEST_P(Scan, AgreesWithThePortableTierAndHasTheSameBitsOnAnyThreads) {
  for (const Form& form : kForms) {
    SCOPED_TRACE(&form - kForms);
    const ScanStep alone(form, tier(), 1);
    EXPECT_LT(alone.distance_from(ScanStep(form, kPortableKernels, 1)), 1e-4);
    // Threads that far outnumber the slices relay them.
    EXPECT_EQ(alone.distance_from(ScanStep(form, tier(), 3 * kSlices)), 0);
  }
}

KT_FOR_EVERY_TIER(Scan);

}  // namespace
}  // namespace kt::test
