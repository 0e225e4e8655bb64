// The three products on every tier, format and method, against float64.
#include <algorithm>
#include <cmath>

#include "gemm/plan.h"
#include "support/products.h"

namespace kt::test {
namespace {

TEST_P(Products, PlainAndPackedBf16WorkForEveryRowCount) {
  for (const Index rows : {1, 3, 7, 8, 9, 12, 13, 17, 20, 25, 33, 47, 100}) {
    const Index out = size_up_to(rows < 30 ? 400 : 200);
    const Index in = size_up_to(rows < 30 ? 400 : 200);
    check_plain_and_packed(out, in, rows);
  }
}

TEST_P(Products, EveryFormatWorksWithFewRowsAndMany) {
  for (const Format& format : kFormats) {
    const Weights weights(tier(), random, format, 270 + random.below(60), 270 + random.below(60));
    for (const Index rows : {1 + random.below(7), 8 + random.below(11), 19 + random.below(12)})
      check(weights, rows, describe(format));
  }
}

TEST_P(Products, FormatsWithOffsetsWorkWithFewRowsAndMany) {
  for (const Format& format : kFormatsWithOffsets) {
    const Weights weights(tier(), random, format, 270 + random.below(60), 288 + 32 * random.below(2));
    for (const Index rows : {1 + random.below(4), 5 + random.below(20)}) check(weights, rows, describe(format));
  }
}

TEST_P(Products, DeepAndWideOnesTakeSeveralBlocksAndGroups) {
  for (const auto& [out, in, rows] : {std::array<Index, 3>{64, 2176, 11}, {1152, 70, 14}, {128, 1280, kRowBlock + 3}}) {
    check_plain_and_packed(out, in, rows);
  }
}

// Here packed rows of blocks have gaps between them, and tiles are fed from plain weights too.
TEST_P(Products, WholeBlocksAtAPowerOfTwoApartWork) {
  for (const auto& [out, in, rows] : {std::array<Index, 3>{128, 1024, 40}, {576, 128, 130}}) {
    check_plain_and_packed(out, in, rows);
  }
}

TEST_P(Products, AWeightGradientSumsScaledRowsThatMayBeIndexed) {
  for (const auto& [rows, out, in] :
       {std::array<Index, 3>{1, 5, 64}, {37, 16, 1100}, {300, 33, 70}, {20, kRowBlock + 9, 130}}) {
    const Values tokens = random.bf16(rows * in);
    const Values dy = random.bf16(rows * out);
    std::vector<std::int32_t> index(rows);
    std::vector<float> weights(rows);
    Values x;
    Values scaled;
    for (Index row = 0; row < rows; ++row) {
      index[row] = static_cast<std::int32_t>(random.below(rows));
      weights[row] = random.below(2) == 0 ? -0.5F : 2;
      x.insert(x.end(), tokens.begin() + index[row] * in, tokens.begin() + (index[row] + 1) * in);
      for (Index i = 0; i < out; ++i) scaled.push_back(4 * weights[row] * dy[row * out + i]);
    }
    const Tensor left(DType::kBf16, {rows, out}, dy, Layout::kPadded);
    const Tensor right(DType::kBf16, {rows, in}, tokens);
    Term term = dyt_x(left.rows(), Matrix::plain({right.rows().data, DType::kBf16, in, index.data()}, rows, in));
    term.a_scale = 4;
    term.a_weights = weights.data();
    const Values got = run(term, out);
    EXPECT_LT(relative_error(got, product_of(transposed(scaled, rows, out), x, rows)), 2e-6) << rows;
    EXPECT_TRUE(run(term, out, 2) == got) << rows;
  }
}

// The other side is as much smaller in those channels, so every channel counts alike, and none may lose its bits.
TEST_P(Products, ChannelsOfAnySizeOnEitherSideKeepTheirPrecision) {
  constexpr Index kDepth = 320;
  constexpr Index kRows = 16;
  for (const int exponent : {3, 5, 7, 9, 13, 60, -3, -5, -7, -9, -13, -60}) {
    for (const Index period : {2, 16, 101}) {
      Values a = random.bf16(kRows * kDepth);
      Values w = random.bf16(kPanel * kDepth);
      for (Index i = 0; i < std::ssize(a); ++i) a[i] = std::ldexp(a[i], i % kDepth % period == 0 ? exponent : 0);
      for (Index i = 0; i < std::ssize(w); ++i) w[i] = std::ldexp(w[i], i % kDepth % period == 0 ? -exponent : 0);
      const Weights weights(tier(), w, kPanel, kDepth, false);
      const Values got = run(a, weights, Direction::kForward);
      EXPECT_LT(relative_error(got, weights.product(a, Direction::kForward)), 1.5e-3) << exponent << " " << period;
      EXPECT_TRUE(run(a, weights, Direction::kForward, 3) == got) << exponent << " " << period;
    }
  }
}

TEST_P(Products, NanAndInfinityStayInTheirOwnRows) {
  constexpr Index kSize = 320;
  constexpr Index kRows = 20;
  const Weights weights(tier(), random.bf16(kSize * kSize), kSize, kSize, false);
  for (const Direction direction : kDirections) {
    Values a = random.bf16(kRows * kSize);
    const Values clean = run(a, weights, direction);
    a[3 * kSize + 7] = NAN;
    a[11 * kSize + 300] = INFINITY;
    const Values got = run(a, weights, direction);
    for (Index i = 0; i < kRows * kSize; ++i) {
      ASSERT_TRUE(i / kSize == 3 || i / kSize == 11 ? !std::isfinite(got[i]) : got[i] == clean[i]) << i;
    }
  }
}

TEST_P(Products, IntegersServeEveryFormatFromAFewRowsOn) {
  std::vector<Matrix> matrices{Matrix::plain({}, 128, 128), Matrix::packed({}, 100, 100)};
  for (const Format& format : kFormats) matrices.push_back(Matrix::packed(format, 128, 128));
  for (const Matrix& matrix : matrices) {
    for (const Direction direction : kDirections) {
      const Term term{.a = {}, .b = matrix, .direction = direction, .a_is_padded = true};
      for (const Index rows : {4, 5, 32}) {
        const Index least = feeds_int16(matrix.format()) ? 5 : 10;
        const Plan plan = plan_term(tier(), {.terms = {&term, 1}, .rows = rows, .width = 128, .panels = {0, 2}}, term);
        EXPECT_EQ(std::holds_alternative<methods::Int16>(plan.method), tier().int16 != nullptr && rows >= least);
      }
    }
  }
}

// Such small caches change the steps and the groups of every tier that follows them.
TEST_P(Products, NoBitDependsOnTheSizesOfTheCaches) {
  constexpr Index kRows = 14;
  constexpr Index kOut = 256;
  constexpr Index kIn = 1088;
  const Kernels cramped = with_caches(tier(), {16 << 10, 4}, {4 << 10, 2});
  const Values values = random.bf16(kOut * kIn);
  for (const Weights& weights : {Weights(tier(), values, kOut, kIn, true), Weights(tier(), values, kOut, kIn, false),
                                 Weights(tier(), random, kFormats[0], kOut, kIn)}) {
    for (const Direction direction : kDirections) {
      const Index depth = weights.depth(direction);
      const Tensor a(DType::kBf16, {kRows, depth}, random.bf16(kRows * depth), Layout::kPadded);
      const Term term{.a = a.rows(), .b = weights.matrix, .direction = direction};
      EXPECT_TRUE(run(term, kRows, 1, cramped) == run(term, kRows));
    }
  }
}

KT_FOR_EVERY_TIER(Products);

}  // namespace
}  // namespace kt::test
