// 8-bit products.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/int8.h"
#include "kernels/portable/tier.h"
#include "kernels/tiers.h"
#include "support/products.h"

namespace kt::test {
namespace {

// Shapes are small, since an emulated instruction takes microseconds.
class Int8Products : public Products {
 protected:
  static constexpr Index kDepth = kInt8Depth + 50;
  static constexpr Format kInt8{Code::kInt8, ScaleType::kBf16, 1, 0};
  static constexpr Format kInt4{Code::kInt4, ScaleType::kBf16, 1, 32};
  static constexpr Format kFp4{Code::kFp4, ScaleType::kE8M0, 1, 32};

  Weights draw(const Format& format, Direction direction, Index width = kPanel) {
    const bool forward = direction == Direction::kForward;
    return {tier(), random, format, forward ? width : kDepth, forward ? kDepth : width};
  }

  // Gives each row of each group the scale `scale_of(row, group)`, and every byte of codes `byte`, if that is one.
  static void rewrite(Weights& weights, const std::function<float(Index, Index)>& scale_of, int byte = -1) {
    const Matrix& matrix = weights.matrix;
    const Tensor decoded(DType::kBf16, {matrix.out(), matrix.in()});
    for (Index block = 0; block < matrix.out_blocks().end; ++block) {
      if (byte >= 0) std::memset(matrix.block(block, 0), byte, matrix.in_blocks().end * matrix.block_bytes());
      for (Index i = 0; i < matrix.groups().end * kPanel; ++i) {
        const Bf16 scale = to_bf16(scale_of(block * kPanel + i % kPanel, i / kPanel));
        std::byte* const record = matrix.record(block, i / kPanel);
        if (matrix.format().code == Code::kFp4) {
          record[i % kPanel] = static_cast<std::byte>(static_cast<int>(scale) >> 7);
        } else {
          reinterpret_cast<Bf16*>(record)[i % kPanel] = scale;
        }
      }
      load_weights(tier(), matrix, block, decoded.rows());
    }
    weights.values = decoded.values();
  }

  // Values that are their own codes: each row has the largest in each of its steps.
  Values codes(Index rows) {
    Values a(rows * kDepth);
    for (Index i = 0; i < rows * kDepth; ++i)
      a[i] = i % kDepth % kInt8Depth == 0 ? -127 : static_cast<double>(random.below(255) - 127);
    return a;
  }

  static double error(const Values& a, const Weights& weights, Direction direction) {
    return relative_error(run(a, weights, direction), weights.product(a, direction));
  }
};

TEST_P(Int8Products, PassTheCheckAtFirstUse) { EXPECT_STREQ(first_faulty_kernel(tier()), nullptr); }

TEST_P(Int8Products, GiveExactlyTheIntegersOnTilesOfEveryHeight) {
  for (const Direction direction : kDirections) {
    Weights weights = draw(kInt8, direction);
    rewrite(weights, [](Index, Index) { return 1; });
    for (const Index rows : direction == Direction::kForward ? std::vector{3, 11, 16, 35} : std::vector{1, 2, 4, 17})
      EXPECT_EQ(error(codes(rows), weights, direction), 0) << rows;
  }
}

TEST_P(Int8Products, FourBitWeightsLoseNothingWhereTheirScalesAllow) {
  for (const Direction direction : kDirections) {
    Weights by_row = draw({Code::kInt4, ScaleType::kBf16, 1, 0, true}, direction);
    rewrite(by_row, [](Index, Index) { return -2; });
    Weights grouped = draw(kInt4, direction);
    rewrite(grouped, [](Index row, Index group) { return group == 0 || group == 8 || row % 2 == 0 ? 15 : row % 15; });
    Weights fp4 = draw(kFp4, direction);
    rewrite(fp4, [this](Index, Index) { return 2 << random.below(4); });
    for (const Weights* weights : {&by_row, &grouped, &fp4})
      EXPECT_EQ(error(codes(3), *weights, direction), 0) << describe(weights->matrix.format());
  }
}

TEST_P(Int8Products, NothingOverflowsOrSaturatesAtTheExtremeCodes) {
  Values a(3 * kDepth);
  for (Index i = 0; i < 3 * kDepth; ++i) a[i] = i < kDepth || (i >= 2 * kDepth && i % 3 == 0) ? 127 : -127;
  const Format grouped{Code::kInt8, ScaleType::kBf16, 1, 32};
  const Format with_zero_points{Code::kInt4, ScaleType::kBf16, 1, 32, true};
  const std::tuple<Format, int, float> kinds[] = {{kInt8, 0x80, 1},           {kInt8, 0x7f, 1}, {grouped, 0x80, 1},
                                                  {grouped, 0x80, -127},      {kInt4, 0, 15},   {kFp4, 0xf7, 2},
                                                  {with_zero_points, 0xf0, 1}};
  for (const Direction direction : kDirections) {
    for (const auto& [format, byte, scale] : kinds) {
      Weights weights = draw(format, direction);
      rewrite(weights, [scale = scale](Index, Index) { return scale; }, byte);
      EXPECT_LE(error(a, weights, direction), scale < 0 ? 1e-6 : 0) << describe(format) << ", " << byte;
    }
  }
}

TEST_P(Int8Products, EveryFormatIsCloseAndHasThePortableCodesHoweverItIsShared) {
  Kernels portable = kPortableKernels;
  portable.int8 = &kPortableInt8Kernels;
  std::vector<Format> formats = kFormats;
  formats.insert(formats.end(), kFormatsWithOffsets.begin(), kFormatsWithOffsets.end());
  for (const Format& format : formats) {
    for (const Direction direction : kDirections) {
      SCOPED_TRACE(describe(format));
      const Weights weights = draw(format, direction, 70);
      const Values a = random.bf16(3 * kDepth);
      const Values got = run(a, weights, direction);
      const double error = relative_error(got, weights.product(a, direction));
      EXPECT_TRUE(format.code != Code::kFp8 ? error > 0.004 && error < 0.025 : error < 2e-6) << error;
      if (format.code == Code::kFp8) continue;
      const Tensor left(DType::kF32, {3, kDepth}, a);
      const Term term{.a = left.rows(), .b = weights.matrix, .direction = direction};
      EXPECT_LT(relative_error(got, run(term, 3, 1, portable)), 1e-6);
      EXPECT_TRUE(run(term, 3, 2) == got);
    }
  }
}

// The weights ignore that channel, so one code for each value would leave an error of a fifth.
TEST_P(Int8Products, AnOutlierDoesNotDrownItsRowAndNanAndInfinityStayInTheirs) {
  constexpr Index kRows = 13;
  for (const Direction direction : kDirections) {
    Weights weights = draw(kInt8, direction);
    for (Index i = 0; i < kPanel; ++i) {
      const bool forward = direction == Direction::kForward;
      weights.matrix.block(0, 0)[forward ? 4 * i : i / 4 * 4 * kPanel + i % 4] = {};
    }
    rewrite(weights, [](Index, Index) { return 1; });
    Values a = random.bf16(kRows * kDepth);
    for (Index row = 0; row < kRows; row += 2) a[row * kDepth] = 100;
    const Values clean = run(a, weights, direction);
    EXPECT_LT(relative_error(clean, weights.product(a, direction)), 0.01);
    a[2 * kDepth + 7] = NAN;
    a[11 * kDepth + 300] = -HUGE_VAL;
    const Values got = run(a, weights, direction, 2);
    for (Index i = 0; i < kRows * kPanel; ++i)
      ASSERT_TRUE(i / kPanel == 2 || i / kPanel == 11 ? std::isnan(got[i]) : got[i] == clean[i]) << i;
  }
}

TEST_P(Int8Products, TheScaleOfAGroupOfZerosCostsTheOthersNothing) {
  for (const Direction direction : kDirections) {
    for (const Format& format : {kInt4, kFp4}) {
      Weights weights = draw(format, direction);
      for (Index line = 0; line < 4; ++line)
        std::memset(weights.matrix.block(0, 0) + line * 4 * kPanel, 0x88, sizeof(std::uint32_t));
      const float usual = format == kInt4 ? 15 : 2;
      rewrite(weights, [usual](Index row, Index group) { return row + group == 0 ? 0x1p90F : usual; });
      EXPECT_EQ(error(codes(3), weights, direction), 0) << describe(format);
    }
  }
}

KT_FOR_TIERS(Int8Products, int8_tiers_under_test());

using Int8Loops = Int8Products;

// As a whole, A is quantised again for each group of panels. Its halves fit the large scratch, and its eighths the
// small.
TEST_P(Int8Loops, DeepRowsGiveTheSameBitsWhereverTheirCodesAreKept) {
  constexpr Index kDeep = 27 * kInt8Depth;
  const Weights weights(tier(), random, kInt8, 5 * kPanel, kDeep);
  Values a = random.bf16(kRowBlock * kDeep);
  for (Index i = 0; i < std::ssize(a); i += 101) a[i] *= 64;
  const Values got = run(a, weights, Direction::kForward);
  for (const Index parts : {2, 8}) EXPECT_TRUE(run(a, weights, Direction::kForward, parts) == got) << parts;
  a.resize(kDeep);
  const Values first(got.begin(), got.begin() + 5 * kPanel);
  EXPECT_LT(relative_error(first, weights.product(a, Direction::kForward)), 0.01);
}

// The rows of an identity matrix bring out each weight as it is multiplied. A column's unit is 1/127 of what the groups
// of its step can hold. Rounding costs half a unit, and the 8 bits of a multiplier's fraction up to a quarter more.
TEST_P(Int8Loops, EachWeightWithAnOffsetIsRoundedToItsColumnsUnit) {
  const auto check = [this](const Format& format, Direction direction, Index depth, Index width) {
    const bool forward = direction == Direction::kForward;
    const Index out = forward ? width : depth;
    const Index in = forward ? depth : width;
    const RandomMatrix drawn(random, format, out, in, 1);
    Values identity(depth * depth);
    for (Index k = 0; k < depth; ++k) identity[k * depth + k] = 1;
    const Values got = run(identity, Weights(tier(), drawn, format, out, in), direction);
    double worst = 0;
    double squares = 0;
    for (Index column = 0; column < width; ++column) {
      const auto place = [&](Index k) { return forward ? column * in + k : k * in + column; };
      for (Index first = 0; first < depth; first += kInt8Depth) {
        const Index end = std::min(first + kInt8Depth, depth);
        double unit = 1e-30;
        for (Index k = first; k < end; ++k) unit = std::max(unit, drawn.bounds[place(k)] / 127);
        for (Index k = first; k < end; ++k) {
          const double off = std::abs(got[k * width + column] - drawn.unrounded[place(k)]) / unit;
          worst = std::max(worst, off);
          squares += off * off;
        }
      }
    }
    EXPECT_LT(worst, 0.8) << describe(format) << ", forward " << forward << ", " << out << " x " << in;
    // Even rounding errors give 1/12, and the four values of two bits somewhat more. Truncation would give 1/3.
    EXPECT_LT(squares / static_cast<double>(depth * width), 1.0 / 6) << describe(format);
  };
  for (const Format& format : kFormatsWithOffsets) {
    // This type has no scale of zero to pad a block with, and its files fill their blocks.
    const Index least = format.scale_type == ScaleType::kSignedOdd4 ? kPanel : format.group_columns;
    for (const Direction direction : kDirections) {
      check(format, direction, kInt8Depth + least, kPanel);
      check(format, direction, least, least);
    }
  }
}

KT_FOR_TIERS(Int8Loops, std::vector{int8_tiers_under_test().back()});

}  // namespace
}  // namespace kt::test
