// Products that take quantised weights straight to 16-bit integers.
#include <algorithm>
#include <cmath>

#include "kernels/portable/tier.h"
#include "support/products.h"

namespace kt::test {
namespace {

class Int16Codes : public Products {
 protected:
  static constexpr Index kSize = kInt16Depth;
  static constexpr Format kFp8{Code::kFp8, ScaleType::kF32, 128, 128};
  static constexpr Format kInt8{Code::kInt8, ScaleType::kBf16, 1, 0};
  static constexpr Format kInt4{Code::kInt4, ScaleType::kBf16, 1, 32};

  void SetUp() override {
    if (tier().int16 == nullptr) GTEST_SKIP() << "this tier has no integer products";
  }

  // The product with the first panel, with NaN for what the kernel misses. Nothing if it declines.
  static Values multiply(const Values& a, const Weights& weights, Direction direction) {
    const Index rows = std::ssize(a) / kSize;
    std::vector<Int16Row> codes(rows);
    tier().int16->pack(Tensor(DType::kF32, {rows, kSize}, a).rows(), rows, kSize, codes.data());
    std::vector<float> sums(rows * kPanel);
    std::vector<std::uint8_t> missed(rows);
    Prefetcher nothing;
    const bool taken = tier().int16->multiply_codes(
        {{}, nullptr, {sums.data(), DType::kF32, kPanel}, rows, kSize, kPanel, false}, codes.data(),
        weights.matrix.blocks(direction, 0, {0, kSize}), direction == Direction::kBackward, missed.data(), nothing);
    for (Index i = 0; i < rows * kPanel; ++i) {
      if ((missed[i / kPanel] >> i % kPanel / kWidthMultiple & 1) != 0) sums[i] = NAN;
    }
    return taken ? Values(sums.begin(), sums.end()) : Values();
  }

  // The kernel must not leave out more than `1 - share` of them.
  static void expect_weights_within(double codes, double share, const Weights& weights) {
    SCOPED_TRACE(describe(weights.matrix.format()));
    const double code = std::max(std::ranges::max(weights.values), -std::ranges::min(weights.values)) / 4095;
    Values identity(kSize * kSize);
    for (Index i = 0; i < kSize; ++i) identity[i * (kSize + 1)] = 1;
    for (const Direction direction : kDirections) {
      const Values got = multiply(identity, weights, direction);
      const Values wanted = weights.product(identity, direction);
      Index compared = 0;
      for (Index i = 0; i < std::ssize(got); ++i) {
        if (std::isnan(got[i])) continue;
        ASSERT_NEAR(got[i], wanted[i / kPanel * kSize + i % kPanel], codes * code) << i;
        ++compared;
      }
      EXPECT_GT(compared, kSize * kPanel * share);
    }
  }
};

// Without the rounding to BF16, a large weight would be up to eight codes away.
TEST_P(Int16Codes, EveryWeightIsWithinACodeOfItsBf16Value) {
  for (const Format& format : kFormats) {
    if (feeds_int16(format)) expect_weights_within(1.2, 0.75, {tier(), random, format, kSize, kSize});
  }
}

// The scale, the product and the offset are each rounded once.
TEST_P(Int16Codes, EveryWeightWithAnOffsetIsNearItsUnroundedValue) {
  for (const Format& format : kFormatsWithOffsets) {
    if (!feeds_int16(format)) continue;
    RandomMatrix drawn(random, format, kSize, kSize, 1);
    drawn.weights = drawn.unrounded;
    expect_weights_within(1.5, 0.5, {tier(), drawn, format, kSize, kSize});
  }
}

TEST_P(Int16Codes, TheLargestSumsOfWeightsWithOffsetsDoNotOverflow) {
  for (const Format& format : kFormatsWithOffsets) {
    for (const int byte : {0x00, 0xff}) {
      const bool is_zero = format.code == (byte == 0 ? Code::kNvFp4 : Code::kIq2);
      if (is_zero || !feeds_int16(format)) continue;
      RandomMatrix drawn(random, format, kSize, kSize, 1);
      std::ranges::fill(drawn.codes, byte);
      std::ranges::fill(drawn.scales, 0x3f);
      std::ranges::fill(drawn.factors, 0x3b);
      const Weights weights(tier(), drawn, format, kSize, kSize);
      Bf16 decoded[kBlockElements];
      Prefetcher nothing;
      kPortableKernels.pack_blocks(weights.matrix.blocks(Direction::kForward, 0, {0, kPanel}), false, decoded, nothing);
      const double sum = kSize * to_float(decoded[0]);
      for (const Direction direction : kDirections) {
        const Values got = multiply(Values(kSize, 1), weights, direction);
        ASSERT_FALSE(got.empty()) << describe(format);
        EXPECT_NEAR(got[0], sum, std::abs(sum) / 200) << describe(format);
      }
    }
  }
}

TEST_P(Int16Codes, TheLargestSumsDoNotOverflow) {
  for (const auto& [format, byte, value] :
       {std::tuple{kFp8, 0xfe, -448.0F}, {kInt8, 0x80, -128.0F}, {kInt4, 0, -8.0F}}) {
    RandomMatrix drawn(random, format, kSize, kSize, 1);
    std::ranges::fill(drawn.codes, byte);
    std::ranges::fill(drawn.scales, 0x3f);
    const float scale = format.scale_type == ScaleType::kF32 ? std::bit_cast<float>(0x3f3f3f3f) : 0x1.7ep-1F;
    for (const Direction direction : kDirections) {
      const Values got = multiply(Values(kSize, 1), {tier(), drawn, format, kSize, kSize}, direction);
      ASSERT_FALSE(got.empty()) << describe(format);
      EXPECT_LT(relative_error(got, Values(kPanel, kSize * to_float(to_bf16(value * scale)))), 3e-4);
    }
  }
}

TEST_P(Int16Codes, ScalesThatSayTooLittleOfAColumnAreDeclinedAndTheProductStaysRight) {
  const Values a = random.bf16(4 * kSize);
  RandomMatrix one_large_row(random, kInt8, kSize, kSize, 1);
  one_large_row.scales[2 * 5 + 1] += 4;
  for (Index i = 0; i < kSize; ++i) one_large_row.weights[5 * kSize + i] *= 256;
  const Weights uneven(tier(), one_large_row, kInt8, kSize, kSize);
  EXPECT_FALSE(multiply(a, uneven, Direction::kForward).empty());
  EXPECT_TRUE(multiply(a, uneven, Direction::kBackward).empty());
  EXPECT_LT(relative_error(run(a, uneven, Direction::kBackward), uneven.product(a, Direction::kBackward)), 1.5e-3);

  for (const Direction direction : kDirections) {
    RandomMatrix one_small_column(random, kFp8, kSize, kSize, 1);
    for (Index i = 0; i < kSize; ++i)
      one_small_column.codes[direction == Direction::kForward ? 37 * kSize + i : i * kSize + 37] &= 0xbf;
    EXPECT_TRUE(multiply(a, {tier(), one_small_column, kFp8, kSize, kSize}, direction).empty());
  }
}

TEST_P(Int16Codes, RowsThatTheCodesCannotHoldTakeFloatingPoint) {
  const Weights weights(tier(), random, kInt4, kSize, kSize);
  for (const Direction direction : kDirections) {
    Values a = random.bf16(4 * kSize);
    for (Index i = 0; i < kSize; ++i) a[kSize + i] *= 0x1p60;
    EXPECT_TRUE(std::isnan(multiply(a, weights, direction).at(kPanel)));
    EXPECT_LT(relative_error(run(a, weights, direction), weights.product(a, direction)), 2e-6);
  }
}

KT_FOR_EVERY_TIER(Int16Codes);

}  // namespace
}  // namespace kt::test
