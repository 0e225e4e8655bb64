// The dense layers' products on every tier and stand-in, against their definitions in double precision.
#include <cmath>

#include "dense/attention.h"
#include "dense/linear.h"
#include "dense/one_query.h"
#include "gemm/product.h"
#include "support/tensor.h"
#include "support/tiers.h"

namespace kt::test {
namespace {

class DenseLayers : public TierTest {
 protected:
  Tensor normal(const std::vector<Index>& shape, double deviation = 1) {
    Index count = 1;
    for (const Index size : shape) count *= size;
    return {DType::kBf16, shape, random_.bf16(count, deviation), Layout::kPadded};
  }

  static void expect_close(const char* name, const Tensor& found, const Values& wanted) {
    EXPECT_LT(relative_error(found.values(), wanted), 0.008) << name;
    EXPECT_TRUE(found.surroundings_are_intact()) << name;
  }

  std::shared_ptr<Runtime> runtime_ = Runtime::get({3, 1, {}});
  Random random_{1};
};

struct Array {
  Values values;
  Index rows;

  Index columns() const { return std::ssize(values) / rows; }

  Array transposed() const {
    Array result{values, columns()};
    for (Index i = 0; i < std::ssize(values); ++i) result.values[i % result.rows * rows + i / result.rows] = values[i];
    return result;
  }

  // `start` + this x other.
  Array times(const Array& other, Values start = {}) const {
    const Index depth = columns();
    const Index width = other.columns();
    start.resize(rows * width);
    for (Index i = 0; i < rows * depth; ++i) {
      double* const sums = &start[i / depth * width];
      const double* const right = &other.values[i % depth * width];
      for (Index j = 0; j < width; ++j) sums[j] += values[i] * right[j];
    }
    return {start, rows};
  }
};

Array array_of(const Tensor& matrix) { return {matrix.values(), matrix.view().shape[0]}; }

TEST_P(DenseLayers, ALinearLayerWithItsAdapterHasEveryGradient) {
  constexpr Index kIn = 67;
  constexpr Index kOut = 70;
  constexpr Index kRank = 3;
  for (const Index rows : {5, 771}) {  // with many, the weights are packed once
    const Tensor x = normal({rows, kIn});
    const Tensor w = normal({kOut, kIn}, 0.1);
    const Tensor a = normal({kRank, kIn}, 0.1);
    const Tensor b = normal({kOut, kRank}, 0.5);
    const Tensor grad_y = normal({rows, kOut});
    const Tensor projected(DType::kF32, {rows, kRank});
    const Tensor y(DType::kBf16, {rows, kOut});
    const Tensor grad_x(DType::kBf16, {rows, kIn});
    const Tensor grad_a(DType::kF32, {kRank, kIn});
    const Tensor grad_b(DType::kF32, {kOut, kRank});
    const Tensor grad_w(DType::kBf16, {kOut, kIn});
    const Linear linear{.weights = plain_weights(w.view()), .a = a.view(), .b = b.view()};
    linear_forward(*runtime_, tier(), linear, x.view(), projected.view(), y.view());
    linear_backward(*runtime_, tier(), linear, x.view(), projected.view(), grad_y.view(),
                    {grad_x.view(), grad_a.view(), grad_b.view(), grad_w.view()});

    const Array merged = array_of(b).times(array_of(a), w.values());
    const Array grad_merged = array_of(grad_y).transposed().times(array_of(x));
    expect_close("y", y, array_of(x).times(merged.transposed()).values);
    expect_close("x", grad_x, array_of(grad_y).times(merged).values);
    expect_close("w", grad_w, grad_merged.values);
    expect_close("a", grad_a, array_of(b).transposed().times(grad_merged).values);
    expect_close("b", grad_b, grad_merged.times(array_of(a).transposed()).values);
  }
}

// Threads that outnumber the tasks cut the rows finer, and the packing of the weights too.
TEST_P(DenseLayers, TheThreadCountDoesNotChangeALinearLayersBits) {
  constexpr Index kWidth = 2 * kPanel;
  constexpr Index kRank = 3;
  for (const Index rows : {201, 771}) {
    const Tensor x = normal({rows, kWidth});
    const Tensor w = normal({kWidth, kWidth}, 0.1);
    const Tensor a = normal({kRank, kWidth}, 0.1);
    const Tensor b = normal({kWidth, kRank}, 0.5);
    const Linear linear{
        .weights = plain_weights(w.view()), .a = a.view(), .b = b.view(), .dropout = rows < kRowBlock ? 0.1F : 0};
    const auto run = [&](int threads) {
      const Tensor projected(DType::kF32, {rows, kRank});
      const Tensor y(DType::kF32, {rows, kWidth});
      const Tensor grad_x(DType::kF32, {rows, kWidth});
      const Tensor grad_w(DType::kF32, {kWidth, kWidth});
      const auto runtime = Runtime::get({threads, 1, {}});
      linear_forward(*runtime, tier(), linear, x.view(), projected.view(), y.view());
      linear_backward(*runtime, tier(), linear, x.view(), projected.view(), x.view(),
                      {.x = grad_x.view(), .weights = grad_w.view()});
      return std::array{y.values(), grad_x.values(), grad_w.values()};
    };
    EXPECT_TRUE(run(1) == run(rows < kRowBlock ? 7 : 25)) << rows;
  }
}

// With one head of keys, the heads of queries are further rows of one matrix.
TEST_P(DenseLayers, AttentionInAWindowHasEveryGradient) {
  constexpr Index kLength = 141;
  constexpr Index kHeads = 2;
  constexpr Index kWindow = 70;
  constexpr Index kKeyWidth = 24;
  constexpr Index kValueWidth = 72;
  constexpr float kScale = 0.25F;
  const Tensor q = normal({kLength, kHeads, kKeyWidth});
  const Tensor k = normal({kLength, 1, kKeyWidth});
  const Tensor v = normal({kLength, 1, kValueWidth});
  const Tensor grad_output = normal({kLength, kHeads, kValueWidth});
  std::vector<Index> spans;
  for (Index end = 1; end <= kLength; ++end) spans.insert(spans.end(), {std::max<Index>(end - kWindow, 0), end});
  const Tensor output(DType::kBf16, {kLength, kHeads, kValueWidth});
  const Tensor grad_q(DType::kBf16, {kLength, kHeads, kKeyWidth});
  const Tensor grad_k(DType::kBf16, {kLength, 1, kKeyWidth});
  const Tensor grad_v(DType::kBf16, {kLength, 1, kValueWidth});
  const Tensor log_sums(DType::kF32, {1, kHeads, kLength});
  const Tensor deltas(DType::kF32, {1, kHeads, kLength});
  const Attention attention{q.view(), k.view(), v.view(), View::dense(spans.data(), DType::kI64, {1, kLength, 2}),
                            {},       {},       kScale};
  attention_forward(*runtime_, tier(), attention, output.view(), log_sums.view());
  attention_backward(*runtime_, tier(), attention, output.view(), log_sums.view(), grad_output.view(),
                     {grad_q.view(), grad_k.view(), grad_v.view(), deltas.view()});

  const Array queries{q.values(), kLength * kHeads};
  const Array grads{grad_output.values(), kLength * kHeads};
  Array weights = queries.times(array_of(k).transposed());
  Array grad_scores = grads.times(array_of(v).transposed());
  for (Index row = 0; row < weights.rows; ++row) {
    double* const p = &weights.values[row * kLength];
    double* const g = &grad_scores.values[row * kLength];
    double sum = 0;
    double delta = 0;
    for (Index key = 0; key < kLength; ++key) {
      const Index distance = row / kHeads - key;
      sum += p[key] = distance >= 0 && distance < kWindow ? std::exp(kScale * p[key]) : 0;
    }
    for (Index key = 0; key < kLength; ++key) delta += (p[key] /= sum) * g[key];
    for (Index key = 0; key < kLength; ++key) g[key] = kScale * p[key] * (g[key] - delta);
  }
  expect_close("output", output, weights.times(array_of(v)).values);
  expect_close("q", grad_q, grad_scores.times(array_of(k)).values);
  expect_close("k", grad_k, grad_scores.transposed().times(queries).values);
  expect_close("v", grad_v, weights.transposed().times(grads).values);
}

TEST_P(DenseLayers, OneQueryAttendsToSeveralRunsOfKeys) {
  constexpr Index kKeys = 531;
  constexpr Index kHeads = 5;
  constexpr Index kKeyWidth = 43;
  constexpr Index kValueWidth = 77;
  constexpr float kScale = 0.25F;
  const Tensor q = normal({1, kHeads, kKeyWidth});
  const Tensor k = normal({1, kKeys, kKeyWidth});
  const Tensor v = normal({1, kKeys, kValueWidth});
  const Tensor output(DType::kBf16, {1, kHeads, kValueWidth});
  attend_one_query(*runtime_, tier(), {q.view(), {k.view(), 1}, {v.view(), 1}, {}, {}, kScale}, output.view());

  Array weights = Array{q.values(), kHeads}.times(Array{k.values(), kKeys}.transposed());
  for (Index head = 0; head < kHeads; ++head) {
    const std::span row(&weights.values[head * kKeys], kKeys);
    double sum = 0;
    for (double& weight : row) sum += weight = std::exp(kScale * weight);
    for (double& weight : row) weight /= sum;
  }
  expect_close("output", output, weights.times(Array{v.values(), kKeys}).values);
}

KT_FOR_EVERY_TIER(DenseLayers);

}  // namespace
}  // namespace kt::test
