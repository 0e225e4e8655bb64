// Each kernel of each tier, over its remainders, against a slow reference.
#include <algorithm>
#include <cmath>

#include "kernels/portable/tier.h"
#include "support/panel.h"
#include "support/reference.h"
#include "support/tiers.h"

namespace kt::test {
namespace {

using Kind = Activation::Kind;

constexpr DType kTypes[] = {DType::kBf16, DType::kF32};
// Every mixture of vectors of 16, 8 and 4 lanes and single ones.
constexpr Index kSizes[] = {1, 2, 3, 4, 7, 8, 13, 16, 17, 22, 27, 31, 32, 45, 63, 64};

Values stored_as(DType type, Values values) {
  for (double& value : values) {
    const auto single = static_cast<float>(value);
    value = type == DType::kBf16 ? to_float(to_bf16(single)) : single;
  }
  return values;
}

Values some(const Values& values, Index first, Index count) {
  return {values.begin() + first, values.begin() + first + count};
}

bool holds(const Tensor& tensor, const Values& wanted, double tolerance = 0) {
  return relative_error(tensor.values(), wanted) <= tolerance && tensor.surroundings_are_intact();
}

class Kernel : public TierTest {
 protected:
  Tensor multiply(const Values& a, const Tensor& panel, const Values& old_c, Index rows, Index width, bool accumulate) {
    const Index depth = std::ssize(a) / rows;
    const Tensor left(tier().operand, {rows, depth}, a, Layout::kPadded);
    Tensor c(DType::kF32, {rows, width}, accumulate ? old_c : Values(old_c.size(), NAN), Layout::kPadded);
    Prefetcher prefetcher(blocks_of(panel, 1), 1 + random.below(8));
    tier().multiply({left.rows(), panel.as<Bf16>(), c.rows(), rows, depth, width, accumulate}, prefetcher);
    return c;
  }

  KernelScope scope{tier()};
  Random random{7};
};

TEST_P(Kernel, MultiplyIsRightForEveryShapeAndARowsBitsDoNotDependOnTheOthers) {
  constexpr Index kRows = 66;
  for (Index width = kWidthMultiple; width <= kPanel; width += kWidthMultiple) {
    for (const auto& [accumulate, whole_blocks] :
         {std::pair{false, false}, {true, false}, {false, true}, {true, true}}) {
      const Index depth =
          whole_blocks ? 2 * kPanel : tier().depth_multiple + (accumulate == (width % 32 == 0) ? kPanel : 0);
      const Values a = random.bf16(kRows * depth);
      const Values b = random.bf16(depth * width);
      const Values old_c = random.floats(kRows * width);
      Values wanted = accumulate ? old_c : Values(old_c.size());
      for (Index i = 0; i < kRows * width; ++i) {
        for (Index k = 0; k < depth; ++k) wanted[i] += a[i / width * depth + k] * b[k * width + i % width];
      }
      const Tensor panel(DType::kBf16, {depth * width}, as_panel(b, depth, width, depth, width));
      const Tensor all = multiply(a, panel, old_c, kRows, width, accumulate);
      ASSERT_TRUE(holds(all, wanted, 1e-6)) << width << " " << depth;
      const Values all_values = all.values();
      for (Index rows = 1; rows < kRows; rows += rows < 18 ? 1 : 7) {
        const Index first = kRows - rows;
        const Tensor last = multiply(some(a, first * depth, rows * depth), panel,
                                     some(old_c, first * width, rows * width), rows, width, accumulate);
        ASSERT_TRUE(holds(last, some(all_values, first * width, rows * width))) << rows << " " << width << " " << depth;
      }
    }
  }
}

TEST_P(Kernel, MultiplyReadsRowsThroughAnIndex) {
  if (!tier().takes_index) GTEST_SKIP() << "this tier needs its rows gathered";
  constexpr Index kTokens = 11;
  constexpr Index kDepth = 2 * kPanel;
  const Values tokens = random.bf16(kTokens * kDepth);
  const Tensor source(tier().operand, {kTokens, kDepth}, tokens, Layout::kPadded);
  for (const Index rows : {1, 2, 5, 13, 47}) {
    for (const Index width : {kWidthMultiple, kPanel}) {
      const Tensor panel(DType::kBf16, {kDepth * width}, random.bf16(kDepth * width));
      std::vector<std::int32_t> index(rows);
      Values gathered;
      for (std::int32_t& token : index) {
        token = static_cast<std::int32_t>(random.below(kTokens));
        for (const double value : some(tokens, token * kDepth, kDepth)) gathered.push_back(value);
      }
      const Tensor c(DType::kF32, {rows, width}, Layout::kPadded);
      const Rows a{source.rows().data, tier().operand, source.rows().stride, index.data()};
      Prefetcher nothing;
      tier().multiply({a, panel.as<Bf16>(), c.rows(), rows, kDepth, width, false}, nothing);
      ASSERT_TRUE(holds(c, multiply(gathered, panel, Values(rows * width), rows, width, false).values())) << rows;
    }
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

TEST_P(Kernel, MultiplyTakesAsManyPrefetchRunsAsItsPassesSay) {
  constexpr Index kRows = 64;
  constexpr Index kRuns = 256;
  const Tensor a(tier().operand, {kRows, 2 * kPanel});
  const Tensor panel(DType::kBf16, {2 * kBlockElements});
  const Tensor c(DType::kF32, {kRows, kPanel});
  for (Index rows = 1; rows <= kRows; rows += rows < 18 ? 1 : 5) {
    Prefetcher prefetcher(blocks_of(panel, 1), kRuns);
    Prefetcher wanted = prefetcher;
    tier().multiply({a.rows(), panel.as<Bf16>(), c.rows(), rows, 2 * kPanel, kPanel, false}, prefetcher);
    for (Index run = 0; run < 2 * tier().passes(rows); ++run) wanted.next_run();
    EXPECT_EQ(prefetcher.next_run().address, wanted.next_run().address) << rows;
  }
}

TEST_P(Kernel, PackingBf16BlocksTransposesEach) {
  Values blocks;
  Values wanted;
  for (Index block = 0; block < 3; ++block) {
    const Values matrix = random.bf16(kBlockElements);
    for (const double value : as_panel(matrix, kPanel, kPanel, kPanel, kPanel)) blocks.push_back(value);
    if (block == 1) continue;
    for (const double value : as_panel(transposed(matrix, kPanel, kPanel), kPanel, kPanel, kPanel, kPanel)) {
      wanted.push_back(value);
    }
  }
  const Tensor source(DType::kBf16, {3 * kBlockElements}, blocks);
  const Tensor panel(DType::kBf16, {2 * kBlockElements});
  Prefetcher prefetcher(blocks_of(source, 2), 2);
  tier().pack_blocks({blocks_of(source, 2, 2)}, true, panel.as<Bf16>(), prefetcher);
  EXPECT_TRUE(holds(panel, wanted));
}

TEST_P(Kernel, BothPackersRoundAndPadAnyShape) {
  for (const Index depth : kSizes) {
    for (const DType type : kTypes) {
      for (const Index width : {depth, 1 + random.below(kPanel)}) {
        const Values matrix = random.floats(depth * width);
        const Index padded_depth = round_up(depth, tier().depth_multiple);
        const Index padded_width = round_up(width, kWidthMultiple);
        const Values wanted = as_panel(stored_as(DType::kBf16, matrix), depth, width, padded_depth, padded_width);
        const auto packs = [&](auto pack, const Tensor& source) {
          const Tensor panel(DType::kBf16, {padded_depth * padded_width});
          pack({source.rows(), depth, width, panel.as<Bf16>(), padded_depth, padded_width});
          return holds(panel, wanted);
        };
        ASSERT_TRUE(packs(tier().pack_rows, {type, {depth, width}, matrix, Layout::kPadded})) << depth << " " << width;
        ASSERT_TRUE(
            packs(tier().pack_columns, {type, {width, depth}, transposed(matrix, depth, width), Layout::kPadded}))
            << depth << " " << width;
      }
    }
  }
}

TEST_P(Kernel, CopyGathersScalesAndPads) {
  const std::int32_t index[] = {2, 0};
  for (const Index columns : kSizes) {
    for (const DType from : kTypes) {
      for (const DType to : kTypes) {
        const float scale = columns % 2 == 0 ? 1 : -0.7F;
        const Index padded = columns + columns % 3;
        const Tensor source(from, {3, columns}, random.floats(3 * columns), Layout::kPadded);
        const Values values = source.values();
        Values wanted(2 * padded);
        for (Index i = 0; i < 2 * columns; ++i) {
          wanted[i / columns * padded + i % columns] = values[index[i / columns] * columns + i % columns] * scale;
        }
        const Tensor target(to, {2, padded}, Layout::kPadded);
        tier().copy({source.rows().data, from, source.rows().stride, index}, target.rows(), 2, columns, padded, scale);
        ASSERT_TRUE(holds(target, stored_as(to, wanted))) << columns;
      }
    }
  }
}

TEST_P(Kernel, RoundingToBf16TakesTiesToEvenAndKeepsNanAndInfinity) {
  const std::pair<std::uint32_t, std::uint16_t> cases[] = {
      {0x3f808000, 0x3f80}, {0x3f818000, 0x3f82}, {0xbf808001, 0xbf81}, {0x7f7fffff, 0x7f80},
      {0xff800000, 0xff80}, {0x7f800001, 0x7fc0}, {0xffffffff, 0xffff}, {0x80000000, 0x8000}};
  constexpr Index kColumns = 29;
  for (const auto& [single, half] : cases) {
    std::vector<std::uint32_t> from(kColumns, single);
    std::vector<std::uint16_t> to(kColumns);
    tier().copy({from.data(), DType::kF32}, {to.data(), DType::kBf16}, 1, kColumns, kColumns, 1);
    EXPECT_EQ(to, std::vector(kColumns, half));
  }
}

TEST_P(Kernel, TransposeTakesAnyShape) {
  for (const Index rows : kSizes) {
    for (const DType from : kTypes) {
      for (const DType to : kTypes) {
        const Index columns = 1 + random.below(47);
        const Tensor source(from, {rows, columns}, random.floats(rows * columns), Layout::kPadded);
        const Tensor target(to, {columns, rows}, Layout::kPadded);
        tier().transpose(source.rows(), target.rows(), rows, columns);
        ASSERT_TRUE(holds(target, stored_as(to, transposed(source.values(), rows, columns)))) << rows << " " << columns;
      }
    }
  }
}

TEST_P(Kernel, DropZeroesExactlyTheMaskedElements) {
  const std::uint32_t keys[] = {1, 0xdeadbeef};
  for (const Index columns : kSizes) {
    for (const DType type : kTypes) {
      const DropMask mask{keys, random.below(5000), static_cast<std::uint32_t>(random.below(Index{1} << 32))};
      Values wanted = random.bf16(2 * columns);
      const Tensor values(type, {2, columns}, wanted, Layout::kPadded);
      for (Index i = 0; i < 2 * columns; ++i) {
        if (dropout_hash(keys[i / columns], mask.first_column + i % columns) < mask.threshold) wanted[i] = 0;
      }
      tier().drop(values.rows(), 2, columns, mask);
      ASSERT_TRUE(holds(values, wanted)) << columns;
    }
  }
}

TEST_P(Kernel, SumRowsMayWriteOverOneOfItsTerms) {
  const float weights[] = {0.5F, -3, 1};
  for (const Index size : kSizes) {
    const Index columns = size + size % 3 * kPanel;
    const Values values = random.bf16(3 * columns);
    Values wanted(columns);
    for (Index i = 0; i < 3 * columns; ++i) wanted[i % columns] += weights[i / columns] * values[i];
    const Tensor first(DType::kF32, {columns}, some(values, 0, columns));
    const Tensor others(DType::kF32, {2, columns}, some(values, columns, 2 * columns));
    const float* terms[] = {first.as<float>(), others.rows().row<float>(0), others.rows().row<float>(1)};
    const Tensor rounded(DType::kBf16, {columns});
    tier().sum_rows(terms, weights, 3, columns, rounded.rows());
    tier().sum_rows(terms, weights, 3, columns, first.rows());
    ASSERT_TRUE(holds(first, wanted, 1e-6)) << columns;
    ASSERT_TRUE(holds(rounded, stored_as(DType::kBf16, first.values()))) << columns;
  }
}

TEST_P(Kernel, EveryActivationAndItsDerivativesAreRightFromTinyInputsToHugeOnes) {
  constexpr Index kRows = 2;
  constexpr Index kCount = kRows * kPanel;
  const float row_weights[kRows] = {0.75F, -2};
  const double tolerance = tier().operand == DType::kBf16 ? 0x1p-8 : 1e-4;
  const auto tile = [](const Values& values) { return Tensor(DType::kF32, {kCount}, values); };
  const auto operand = [] { return Tensor(tier().operand, {kRows, kPanel}, Layout::kPadded); };
  for (const Kind kind : {Kind::kSilu, Kind::kGeluTanh, Kind::kClampedSilu, Kind::kClampedSwish, Kind::kRelu2}) {
    for (const double deviation : {0.01, 2.0, 300.0}) {
      SCOPED_TRACE(std::to_string(static_cast<int>(kind)) + " " + std::to_string(deviation));
      const Activation activation{kind, 2.3F, 1.702F};
      const Values g = random.bf16(kCount, deviation);
      const Values u = random.bf16(kCount, deviation);
      const Values base = random.floats(kCount);
      const Values lora = random.floats(kCount);
      Values h;
      Values by_gate;
      Values by_up;
      Values dots(kRows);
      for (Index i = 0; i < kCount; ++i) {
        const double grad = (base[i] + lora[i]) * row_weights[i / kPanel];
        h.push_back(activated(activation, g[i], u[i]));
        by_gate.push_back(grad * activated_by_gate(activation, g[i], u[i]));
        by_up.push_back(grad * activated_by_up(activation, g[i], u[i]));
        dots[i / kPanel] += h[i] * base[i];
      }

      const Tensor saved(DType::kBf16, {kRows, activation.saved_width()});
      const Tensor hidden = operand();
      tier().activate(activation, {tile(g).as<float>(), tile(u).as<float>(), kRows, saved.as<Bf16>(), hidden.rows()});
      EXPECT_TRUE(holds(hidden, h, tolerance) && saved.surroundings_are_intact());

      const Tensor again = operand();
      const Tensor grad_gate = operand();
      const Tensor grad_up = operand();
      const Tensor got_dots(DType::kF32, {kRows});
      tier().activate_backward(activation,
                               {saved.as<Bf16>(), tile(base).as<float>(), tile(lora).as<float>(), row_weights, kRows,
                                again.rows(), grad_gate.rows(), grad_up.rows(), got_dots.as<float>()});
      EXPECT_TRUE(holds(again, h, tolerance) && holds(got_dots, dots, 1e-3));
      // Far beyond a clamp every gradient is all but zero, and has no relative error to speak of.
      if (deviation > 100 && (kind == Kind::kClampedSilu || kind == Kind::kClampedSwish)) continue;
      EXPECT_TRUE(!activation.has_gate() || holds(grad_gate, by_gate, tolerance));
      EXPECT_TRUE(holds(grad_up, by_up, tolerance));
    }
  }
}

class Int16Kernel : public Kernel {
 protected:
  void SetUp() override {
    if (tier().int16 == nullptr) GTEST_SKIP() << "this tier has no integer products";
  }

  // Adds to `c`, and returns each row's missed columns.
  static std::vector<std::uint8_t> multiply(const Values& a, const Values& b, const Tensor& c,
                                            DType type = DType::kF32) {
    const Index depth = std::ssize(b) / kPanel;
    const Index rows = std::ssize(a) / depth;
    std::vector<Int16Row> codes(rows);
    tier().int16->pack(Tensor(type, {rows, depth}, a, Layout::kPadded).rows(), rows, depth, codes.data());
    const Tensor panel(DType::kBf16, {depth * kPanel}, as_panel(b, depth, kPanel, depth, kPanel));
    std::vector<std::uint8_t> missed(rows);
    Prefetcher nothing;
    tier().int16->multiply({{}, panel.as<Bf16>(), c.rows(), rows, depth, kPanel, true}, codes.data(), missed.data(),
                           nothing);
    return missed;
  }
};

TEST_P(Int16Kernel, IsRightForEveryHeightAndDepth) {
  for (Index rows = 1; rows <= 27; ++rows) {
    const Index depth = (1 + rows % 4) * kPanel;
    const Values a = random.bf16(rows * depth, std::ldexp(1, static_cast<int>(rows) - 20));
    const Values b = random.bf16(depth * kPanel, 0.02);
    const Tensor c(DType::kF32, {rows, kPanel}, Values(rows * kPanel), Layout::kPadded);
    ASSERT_EQ(multiply(a, b, c, kTypes[rows % 2]), std::vector<std::uint8_t>(rows));
    ASSERT_TRUE(holds(c, product_of(a, b, depth), 4e-4)) << rows;
  }
}

TEST_P(Int16Kernel, TransposingOnTheWayChangesNoBitAndMissesTheSameColumns) {
  if (tier().int16->multiply_transposed == nullptr) GTEST_SKIP() << "this tier transposes into a panel first";
  for (Index rows = 1; rows <= 14; ++rows) {
    const Index count = 1 + rows % 4;
    const Index depth = count * kPanel;
    Values stored = random.bf16(2 * count * kBlockElements);
    if (rows % 3 == 0) stored[random.below(kBlockElements)] = INFINITY;
    const Tensor memory(DType::kBf16, {std::ssize(stored)}, stored);
    constexpr Index kBytes = kBlockElements * sizeof(Bf16);
    const Blocks every_other{memory.as<std::byte>(), 2 * kBytes, kBytes, count};
    std::vector<Bf16> panel(depth * kPanel);
    Prefetcher nothing;
    kPortableKernels.pack_blocks({every_other}, true, panel.data(), nothing);
    std::vector<Int16Row> codes(rows);
    tier().int16->pack(Tensor(DType::kF32, {rows, depth}, random.bf16(rows * depth)).rows(), rows, depth, codes.data());

    std::vector<float> wanted(rows * kPanel);
    std::vector<float> got(rows * kPanel, NAN);
    std::vector<std::uint8_t> wanted_missed(rows);
    std::vector<std::uint8_t> missed(rows);
    tier().int16->multiply({{}, panel.data(), {wanted.data(), DType::kF32, kPanel}, rows, depth, kPanel, false},
                           codes.data(), wanted_missed.data(), nothing);
    tier().int16->multiply_transposed({{}, nullptr, {got.data(), DType::kF32, kPanel}, rows, depth, kPanel, false},
                                      codes.data(), every_other, missed.data(), nothing);
    EXPECT_EQ(got, wanted) << rows;
    EXPECT_EQ(missed, wanted_missed) << rows;
    EXPECT_EQ(missed[0] != 0, rows % 3 == 0) << rows;
  }
}

TEST_P(Int16Kernel, TheLargestSumsDoNotOverflow) {
  for (const Index filled : {Index{1}, Index{15}, Index{16}, Index{17}, Index{100}, kInt16Depth}) {
    for (const double sign : {1, -1}) {
      Values a(kInt16Depth);
      std::fill_n(a.begin(), filled, sign * 1.9921875);
      const Values b(kInt16Depth * kPanel, 1.9921875);
      Values rows;  // a tile's sums do not all take the same way
      for (Index row = 0; row < 3; ++row) rows.insert(rows.end(), a.begin(), a.end());
      const Tensor c(DType::kF32, {3, kPanel}, Values(3 * kPanel));
      ASSERT_EQ(multiply(rows, b, c), std::vector<std::uint8_t>(3));
      EXPECT_TRUE(holds(c, product_of(rows, b, kInt16Depth), 3e-4)) << filled;
    }
  }
}

TEST_P(Int16Kernel, LeavesOutOnlyWhatItCannotComputePrecisely) {
  struct Channel {
    double in_a, in_b;
    bool missed;
  };
  const Values row = random.bf16(kInt16Depth);
  const Values panel = random.bf16(kInt16Depth * kPanel);
  for (const auto& [in_a, in_b, missed] : {Channel{0, 1, false},
                                           {1, 0, false},
                                           {0x1p9, 1, false},
                                           {0x1p14, 1, true},
                                           {2, -0x1p14, false},
                                           {0.5, -0x1p14, true},
                                           {0x1p14, 0x1p-14, true},
                                           {0x1p-14, 0x1p14, true},
                                           {0x1p100, 1, true},
                                           {NAN, 1, true},
                                           {1, -HUGE_VAL, true}}) {
    Values a = row;
    Values b = panel;
    a[7] = in_a;
    std::fill_n(b.begin() + 7 * kPanel, kPanel, in_b);
    const Tensor c(DType::kF32, {1, kPanel}, Values(kPanel));
    EXPECT_EQ(multiply(a, b, c)[0], missed ? 0xf : 0) << in_a << " " << in_b;
    EXPECT_TRUE(holds(c, missed ? Values(kPanel) : product_of(a, b, kInt16Depth), 0.0015)) << in_a << " " << in_b;
  }
  const Tensor c(DType::kF32, {1, kPanel}, Values(kPanel));
  EXPECT_EQ(multiply(Values(kInt16Depth), panel, c)[0], 0);
  EXPECT_EQ(multiply(row, Values(panel.size()), c)[0], 0);
  EXPECT_TRUE(holds(c, Values(kPanel)));
}

KT_FOR_EVERY_TIER(Kernel);
KT_FOR_EVERY_TIER(Int16Kernel);

}  // namespace
}  // namespace kt::test
