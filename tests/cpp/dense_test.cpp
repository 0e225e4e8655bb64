// The dense layers' products on every tier and stand-in, against their definitions in double precision.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "dense/attention.h"
#include "dense/indexer.h"
#include "dense/linear.h"
#include "dense/one_query.h"
#include "dense/pooling.h"
#include "dense/streams.h"
#include "dense/tokens.h"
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

  void check_attention(bool selects);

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

// Of one sequence's lists of keys.
View bytes_of(std::vector<std::int32_t>& lists, Index queries) {
  return View::dense(lists.data(), DType::kU8, {1, queries, std::ssize(lists) / queries * Index{sizeof(std::int32_t)}});
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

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
void DenseLayers::check_attention(bool selects) {
  constexpr Index kLength = 141;
  constexpr Index kHeads = 2;
  constexpr Index kWindow = 70;
  constexpr Index kSelected = 3;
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
  std::vector<std::int32_t> selected(kLength * kSelected);  // numbers on both sides of the keys stand for none
  for (std::int32_t& key : selected) key = static_cast<std::int32_t>(random_.below(kLength + 40) - 20);
  const Attention attention{.queries = q.view(),
                            .keys = k.view(),
                            .values = v.view(),
                            .spans = View::dense(spans.data(), DType::kI64, {1, kLength, 2}),
                            .scale = kScale,
                            .selected = selects ? bytes_of(selected, kLength) : View()};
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
    const std::int32_t* const list = &selected[row / kHeads * kSelected];
    double sum = 0;
    double delta = 0;
    for (Index key = 0; key < kLength; ++key) {
      const Index distance = row / kHeads - key;
      const bool is_selected = selects && std::count(list, list + kSelected, key) > 0;
      sum += p[key] = is_selected || (distance >= 0 && distance < kWindow) ? std::exp(kScale * p[key]) : 0;
    }
    for (Index key = 0; key < kLength; ++key) delta += (p[key] /= sum) * g[key];
    for (Index key = 0; key < kLength; ++key) g[key] = kScale * p[key] * (g[key] - delta);
  }
  expect_close("output", output, weights.times(array_of(v)).values);
  expect_close("q", grad_q, grad_scores.times(array_of(k)).values);
  expect_close("k", grad_k, grad_scores.transposed().times(queries).values);
  expect_close("v", grad_v, weights.transposed().times(grads).values);
}

TEST_P(DenseLayers, AttentionInAWindowHasEveryGradient) { check_attention(false); }

TEST_P(DenseLayers, AttentionOverSelectedKeysHasEveryGradient) { check_attention(true); }

// Small integers make every score exact, and many of them equal.
TEST_P(DenseLayers, TheIndexerChoosesTheBestKeysAndOfEqualOnesTheEarlier) {
  constexpr Index kLength = 75;
  constexpr Index kHeads = 3;
  constexpr Index kWidth = 5;
  constexpr Index kBudget = 9;
  const auto integers = [this](Index count) {
    Values values(count);
    for (double& value : values) value = static_cast<double>(random_.below(5) - 2);
    return values;
  };
  const Array q{integers(kLength * kHeads * kWidth), kLength * kHeads};
  const Array k{integers(kLength * kWidth), kLength};
  const Values weights = integers(kLength * kHeads);
  std::vector<Index> spans;
  for (Index end = 0; end < kLength; ++end) spans.insert(spans.end(), {end / 8, end});
  std::vector<std::int32_t> selected(kLength * kBudget);
  select_keys(
      *runtime_, tier(),
      {Tensor(DType::kBf16, {kLength, kHeads, kWidth}, q.values).view(),
       Tensor(DType::kBf16, {1, kLength, kWidth}, k.values).view(),
       Tensor(DType::kF32, {kLength, kHeads}, weights).view(), View::dense(spans.data(), DType::kI64, {1, kLength, 2})},
      bytes_of(selected, kLength));

  const Values products = q.times(k.transposed()).values;
  std::vector<std::int32_t> wanted;
  for (Index query = 0; query < kLength; ++query) {
    Values losses(kLength);
    for (Index i = query * kHeads * kLength; i < (query + 1) * kHeads * kLength; ++i)
      losses[i % kLength] -= weights[i / kLength] * std::max(products[i], 0.0);
    std::vector<std::int32_t> keys(query - query / 8);
    std::iota(keys.begin(), keys.end(), query / 8);
    std::ranges::stable_sort(keys, {}, [&](std::int32_t key) { return losses[key]; });
    keys.resize(lesser(std::ssize(keys), kBudget));
    std::ranges::sort(keys);
    keys.resize(kBudget, -1);
    wanted.insert(wanted.end(), keys.begin(), keys.end());
  }
  EXPECT_EQ(selected, wanted);
}

TEST_P(DenseLayers, StreamsAreMixedAddedAndMultiplied) {
  constexpr Index kCount = 3;
  constexpr Index kWidth = 149;
  const Tensor streams = normal({1, kCount, kWidth});
  const Tensor output = normal({1, 1, kWidth});
  const Tensor mixing(DType::kF32, {1, kCount, kCount}, random_.floats(kCount * kCount));
  const Tensor weights(DType::kF32, {1, kCount, 1}, random_.floats(kCount));
  const Tensor result(DType::kBf16, {1, kCount, kWidth}, Layout::kPadded);
  const Array rows{streams.values(), kCount};
  const Array column{weights.values(), kCount};
  const Array row{output.values(), 1};
  mix_streams(*runtime_, tier(), {weights.view(), output.view()}, {{}, streams.view()}, result.view());
  expect_close("added", result, column.times(row, rows.values).values);
  mix_streams(*runtime_, tier(), {weights.view(), output.view()}, {mixing.view(), streams.view()}, result.view());
  expect_close("mixed", result, column.times(row, Array{mixing.values(), kCount}.times(rows).values).values);
  dot_streams(*runtime_, tier(), streams.view(), result.view(), mixing.view());
  expect_close("dots", mixing, rows.times(Array{result.values(), kCount}.transposed()).values);
  dot_streams(*runtime_, tier(), streams.view(), output.view(), weights.view());
  expect_close("dots with one stream", weights, rows.times(row.transposed()).values);
}

TEST_P(DenseLayers, GatedStreamsAndSwigluHaveTheirGradients) {
  constexpr Index kCount = 3;
  constexpr Index kWidth = 37;
  constexpr float kLimit = 1.1F;
  const Tensor x = normal({1, kCount, kWidth});
  const Tensor gates = normal({1, kCount, kWidth});
  const Tensor grad = normal({1, kWidth});
  const Tensor result(DType::kBf16, {1, kWidth});
  const Tensor grad_x(DType::kBf16, {1, kCount, kWidth});
  const Tensor grad_gates(DType::kBf16, {1, kCount, kWidth});
  gated_mean(*runtime_, tier(), x.view(), gates.view(), result.view(), {}, {});
  gated_mean(*runtime_, tier(), x.view(), gates.view(), grad.view(), grad_x.view(), grad_gates.view());
  const Values u = x.values();
  const Values g = gates.values();
  const Values dy = grad.values();
  Values y(kWidth);
  Values du;
  Values dg;
  for (Index i = 0; i < kCount * kWidth; ++i) {
    y[i % kWidth] += u[i] * sigmoid(g[i]) / kCount;
    du.push_back(dy[i % kWidth] * sigmoid(g[i]) / kCount);
    dg.push_back(du[i] * u[i] * sigmoid(-g[i]));
  }
  expect_close("mean", result, y);
  expect_close("streams", grad_x, du);
  expect_close("gates", grad_gates, dg);

  const Tensor gate(DType::kBf16, {1, kWidth}, Values(g.begin(), g.begin() + kWidth));
  const Tensor up(DType::kBf16, {1, kWidth}, Values(u.begin(), u.begin() + kWidth));
  const Tensor grad_gate(DType::kBf16, {1, kWidth});
  const Tensor grad_up(DType::kBf16, {1, kWidth});
  swiglu(*runtime_, tier(), gate.view(), up.view(), kLimit, result.view(), {}, {});
  swiglu(*runtime_, tier(), gate.view(), up.view(), kLimit, grad.view(), grad_gate.view(), grad_up.view());
  du = dg = y;
  for (Index i = 0; i < kWidth; ++i) {
    const double a = std::min<double>(g[i], kLimit);
    const double b = std::clamp<double>(u[i], -kLimit, kLimit);
    y[i] = a * sigmoid(a) * b;
    du[i] = b == u[i] ? dy[i] * a * sigmoid(a) : 0;
    dg[i] = a == g[i] ? dy[i] * b * sigmoid(a) * (1 + a * sigmoid(-a)) : 0;
  }
  expect_close("hidden", result, y);
  expect_close("up", grad_up, du);
  expect_close("gate", grad_gate, dg);
}

// The result does not change when a matrix is scaled, so the gradient is at right angles to the matrix.
TEST_P(DenseLayers, SinkhornMakesRowsAndColumnsSumToOne) {
  constexpr Index kTokens = 5;
  constexpr Index kCount = 3;
  Values given = random_.bf16(kTokens * kCount * kCount);
  for (double& value : given) value = std::exp(value);
  const Tensor matrices(DType::kF32, {kTokens, kCount, kCount}, given);
  const Tensor result(DType::kF32, {kTokens, kCount, kCount});
  sinkhorn(*runtime_, matrices.view(), 99, 0, {}, result.view());
  const Values y = result.values();
  Values sums(2 * kTokens * kCount);
  for (Index i = 0; i < std::ssize(y); ++i) {
    sums[i / kCount] += y[i];
    sums[(kTokens + i / (kCount * kCount)) * kCount + i % kCount] += y[i];
  }
  EXPECT_LT(relative_error(sums, Values(sums.size(), 1)), 1e-4);
  sinkhorn(*runtime_, matrices.view(), 99, 0, matrices.view(), result.view());
  const Values grad = result.values();
  EXPECT_GT(std::inner_product(grad.begin(), grad.end(), grad.begin(), 0.0), 0.01);
  EXPECT_NEAR(std::inner_product(grad.begin(), grad.end(), given.begin(), 0.0), 0, 1e-3);
  EXPECT_TRUE(result.surroundings_are_intact());
}

TEST_P(DenseLayers, OverlappingGroupsArePooledWithTheirGradients) {
  constexpr Index kGroups = 3;
  constexpr Index kSize = 2;
  constexpr Index kWidth = 37;
  const std::vector<Index> shape{kGroups, kSize, 2 * kWidth};
  const Tensor values = normal(shape);
  const Tensor gates = normal(shape);
  const Tensor bias(DType::kF32, {kSize, 2 * kWidth}, random_.bf16(kSize * 2 * kWidth));
  const Tensor grad = normal({1, kGroups, kWidth});
  const Tensor keys(DType::kBf16, {1, kGroups, kWidth});
  const Tensor grad_values(DType::kBf16, shape);
  const Tensor grad_gates(DType::kBf16, shape);
  const TokenGroups groups{values.view(), gates.view(), bias.view()};
  pool_groups(*runtime_, tier(), groups, keys.view(), {}, {});
  pool_groups(*runtime_, tier(), groups, grad.view(), grad_values.view(), grad_gates.view());

  // One more key takes the last group's first half, and has no gradient.
  const auto key_of = [](Index i) { return (i / (kSize * 2 * kWidth) + 1 - i / kWidth % 2) * kWidth + i % kWidth; };
  const Values v = values.values();
  const Values b = bias.values();
  Values weights = gates.values();
  Values dy = grad.values();
  dy.resize((kGroups + 1) * kWidth);
  Values sums(dy.size());
  Values y(dy.size());
  Values dv;
  Values dg;
  for (Index i = 0; i < std::ssize(v); ++i) sums[key_of(i)] += weights[i] = std::exp(weights[i] + b[i % std::ssize(b)]);
  for (Index i = 0; i < std::ssize(v); ++i) y[key_of(i)] += (weights[i] /= sums[key_of(i)]) * v[i];
  for (Index i = 0; i < std::ssize(v); ++i) {
    dv.push_back(weights[i] * dy[key_of(i)]);
    dg.push_back(dv[i] * (v[i] - y[key_of(i)]));
  }
  y.resize(kGroups * kWidth);
  expect_close("keys", keys, y);
  expect_close("values", grad_values, dv);
  expect_close("gates", grad_gates, dg);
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
