// The three products on every tier, format and method, against float64.
#include "gemm/gemm.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "gemm/plan.h"
#include "gemm/store.h"
#include "kernels/check.h"
#include "kernels/int8.h"
#include "kernels/tables.h"
#include "support/codes.h"
#include "support/panel.h"
#include "support/tiers.h"

namespace kt::test {
namespace {

constexpr Direction kDirections[] = {Direction::kForward, Direction::kBackward};

// A matrix with its memory and its values.
struct Weights {
  // Plain, or packed as BF16.
  Weights(const Kernels& kernels, Values drawn, Index out, Index in, bool plain)
      : values(std::move(drawn)), tensor(DType::kBf16, {out, in}, values, Layout::kPadded) {
    matrix = plain ? Matrix::plain(tensor.rows(), out, in) : allocate({}, out, in);
    for (Index block = 0; !plain && block < matrix.out_blocks().end; ++block)
      store_weights(kernels, matrix, block, tensor.view());
  }

  Weights(const Kernels& kernels, Random& random, const Format& format, Index out, Index in)
      : Weights(kernels, RandomMatrix(random, format, out, in, 1), format, out, in) {}

  Weights(const Kernels& kernels, const RandomMatrix& drawn, const Format& format, Index out, Index in)
      : values(drawn.weights) {
    matrix = allocate(format, out, in);
    const Pages scratch(kWorkerScratchBytes);
    for (Index block = 0; block < matrix.out_blocks().end; ++block)
      store_codes(kernels, matrix, block, drawn.matrix, scratch.data());
  }

  Matrix allocate(const Format& format, Index out, Index in) {
    const Matrix layout = Matrix::packed(format, out, in);
    memory = Pages(layout.bytes());
    return layout.at(memory.data());
  }

  Index depth(Direction direction) const { return direction == Direction::kForward ? matrix.in() : matrix.out(); }
  Values product(const Values& a, Direction direction) const {
    return product_of(a, direction == Direction::kForward ? transposed(values, matrix.out(), matrix.in()) : values,
                      depth(direction));
  }

  Values values;
  Tensor tensor;
  Pages memory;
  Matrix matrix;
};

class Products : public TierTest {
 protected:
  // Through the epilogue, as `parts` x `parts` products that each foresee the next.
  static Values run(const Term& whole, Index rows, Index parts = 1, const Kernels& kernels = tier()) {
    const Index width = whole.direction == Direction::kForward ? whole.b.out() : whole.b.in();
    const Range panels = whole.b.panels(whole.direction);
    Values result(rows * width, NAN);
    Runtime::Lease(*runtime()).run("test", even_tasks(1, 1), [&](Worker& worker) {
      if (worker.tasks.take() == nullptr) return;
      Gemm gemm(kernels, worker);
      for (Index part = 0; part < parts * parts; ++part) {
        const Range some = Range{0, rows}.part(part / parts, parts);
        Term term = whole;
        term.a = whole.a_is_transposed ? whole.a.from(0, some.begin) : whole.a.from(some.begin);
        const auto keep = [&](const Tile& tile) {
          const Index column = tile.panel * kPanel;
          for (Index row = 0; row < tile.rows.size(); ++row) {
            std::copy_n(tile.sums[0].row<float>(row), lesser(kPanel, width - column),
                        &result[(some.begin + tile.rows.begin + row) * width + column]);
          }
        };
        gemm.run(
            {.terms = {&term, 1},
             .rows = some.size(),
             .width = whole.b.is_plain() ? width : panels.end * kPanel,
             .panels = panels.part(part % parts, parts),
             .all_rows = rows,
             .epilogue = keep,
             .upcoming = [&] { return Upcoming{whole.b, whole.direction, panels.part((part + 1) % parts, parts)}; }});
      }
    });
    return result;
  }

  static Values run(const Values& a, const Weights& weights, Direction direction, Index parts = 1,
                    DType type = DType::kBf16) {
    const Index rows = std::ssize(a) / weights.depth(direction);
    const Tensor left(type, {rows, weights.depth(direction)}, a, Layout::kPadded);
    return run((direction == Direction::kForward ? x_wt : dy_w)(left.rows(), weights.matrix), rows, parts);
  }

  static std::shared_ptr<Runtime> runtime() {
    static const auto one_thread = Runtime::get({1, 1, {}});
    return one_thread;
  }

  static double tolerance() { return tier().int16 != nullptr ? 5e-4 : 2e-6; }

  // Sharing the work out must not change a bit.
  void check(const Weights& weights, Index rows, const std::string& name) {
    for (const Direction direction : kDirections) {
      SCOPED_TRACE(testing::Message() << name << ", " << rows << " rows of " << weights.matrix.out() << " x "
                                      << weights.matrix.in() << ", direction " << static_cast<int>(direction));
      const Values a = random.bf16(rows * weights.depth(direction));
      const Values got = run(a, weights, direction);
      const Format& format = weights.matrix.format();
      const bool skips_rounding =
          (rows <= kFewRows && format.code != Code::kBf16) || (format.has_offsets() && tier().int16 != nullptr);
      EXPECT_LT(relative_error(got, weights.product(a, direction)), skips_rounding ? 3e-3 : tolerance());
      EXPECT_TRUE(run(a, weights, direction, 2, DType::kF32) == got);
    }
  }

  Index size_up_to(Index most) {
    return random.below(2) == 0 ? kPanel * (1 + random.below(most / kPanel)) : 1 + random.below(most);
  }

  Random random{11};
};

TEST_P(Products, PlainAndPackedBf16WorkForEveryRowCount) {
  for (const Index rows : {1, 3, 7, 8, 9, 12, 13, 17, 20, 25, 33, 47, 100}) {
    const Index out = size_up_to(rows < 30 ? 400 : 200);
    const Index in = size_up_to(rows < 30 ? 400 : 200);
    const Values values = random.bf16(out * in);
    for (const bool plain : {false, true}) check({tier(), values, out, in, plain}, rows, plain ? "plain" : "packed");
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
    const Values values = random.bf16(out * in);
    for (const bool plain : {false, true}) check({tier(), values, out, in, plain}, rows, plain ? "plain" : "packed");
  }
}

// Here packed rows of blocks have gaps between them, and tiles are fed from plain weights too.
TEST_P(Products, WholeBlocksAtAPowerOfTwoApartWork) {
  for (const auto& [out, in, rows] : {std::array<Index, 3>{128, 1024, 40}, {576, 128, 130}}) {
    const Values values = random.bf16(out * in);
    for (const bool plain : {false, true}) check({tier(), values, out, in, plain}, rows, plain ? "plain" : "packed");
  }
}

TEST(Prefetcher, ItsRunsCoverEveryBlockOnceInAnyNumberOfStreams) {
  constexpr Index kBytes = 1024;
  constexpr Index kStride = 1536;
  std::vector<std::byte> memory(9 * kStride);
  for (const Index streams : {1, 4}) {
    for (const Index count : {1, 3, 4, 9}) {
      Prefetcher prefetcher({memory.data(), kStride, kBytes, count}, 2 * count, streams);
      std::vector<Index> got;
      std::vector<Index> wanted;
      for (Index i = 0; i < 2 * count; ++i) {
        got.push_back(prefetcher.next_run().address - memory.data());
        wanted.push_back(i / 2 * kStride + i % 2 * kBytes / 2);
      }
      EXPECT_TRUE(prefetcher.is_done());
      EXPECT_EQ(got[1], streams > 1 && count > 1 ? kStride : kBytes / 2);
      std::ranges::sort(got);
      EXPECT_EQ(got, wanted);
    }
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
        EXPECT_EQ(plan.method == Method::kInt16, tier().int16 != nullptr && rows >= least);
      }
    }
  }
}

KT_FOR_EVERY_TIER(Products);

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
    RandomMatrix drawn(random, format, kSize, kSize, 1);
    drawn.weights = drawn.unrounded;
    expect_weights_within(1.5, 0.5, {tier(), drawn, format, kSize, kSize});
  }
}

TEST_P(Int16Codes, TheLargestSumsOfWeightsWithOffsetsDoNotOverflow) {
  for (const Format& format : kFormatsWithOffsets) {
    for (const int byte : {0x00, 0xff}) {
      if (format.code == Code::kNvFp4 && byte == 0) continue;  // the weight zero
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
  for (const Format& format : kFormats) {
    for (const Direction direction : kDirections) {
      SCOPED_TRACE(describe(format));
      const Weights weights = draw(format, direction, 70);
      const Values a = random.bf16(3 * kDepth);
      const Values got = run(a, weights, direction);
      const double error = relative_error(got, weights.product(a, direction));
      EXPECT_TRUE(feeds_int8(format) ? error > 0.004 && error < 0.025 : error < 2e-6) << error;
      if (!feeds_int8(format)) continue;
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

KT_FOR_TIERS(Int8Loops, std::vector{int8_tiers_under_test().back()});

}  // namespace
}  // namespace kt::test
