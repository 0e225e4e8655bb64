// Trials of the products, and of the kernels that read or write quantised weights.
#include <algorithm>

#include "kernels/check_trial.h"
#include "kernels/portable/tier.h"

namespace kt::check {
namespace {

Blocks blocks_at(const Bf16* first, Index count) {
  constexpr Index kBytes = kBlockElements * sizeof(Bf16);
  return {reinterpret_cast<const std::byte*>(first), kBytes, kBytes, count};
}

void try_multiply(Bench& bench) {
  const Rows a = bench.matrix(bench.kernels.operand, 3 * kRowMultiple, 2 * kPanel);
  const Bf16* panel = bench.bf16s(2 * kBlockElements);
  for (const Index rows : {1, 2, 3, 4, 11, 23, 40}) {
    for (const Index width : {kWidthMultiple * (1 + rows % 3), kPanel}) {
      const Index depth = rows % 4 == 3 ? 96 : 2 * kPanel;
      Prefetcher prefetcher(blocks_at(panel, 2), 2 * bench.kernels.passes(rows));
      const Rows c = bench.matrix(DType::kF32, rows + 1, width);
      bench.kernels.multiply({a, panel, c, rows, depth, width, rows % 2 == 0}, prefetcher);
    }
  }
}

// Multiplies by the transposes of two BF16 blocks: with `method(product, blocks, panel)` if the tier has that, and
// otherwise as usual.
void try_method(Bench& bench, bool has_method, const auto& method) {
  const Rows a = bench.matrix(bench.kernels.operand, 3 * kRowMultiple, 2 * kPanel);
  const Blocks weights = blocks_at(bench.bf16s(2 * kBlockElements), 2);
  std::vector<Bf16> panel(2 * kBlockElements);
  Prefetcher nothing;
  for (const Index rows : {5, 9, 24, 41}) {
    const Rows c = bench.matrix(DType::kF32, rows + 1, kPanel);
    const PanelProduct product{a, panel.data(), c, rows, 2 * kPanel, kPanel, rows != 5 && rows != 41};
    kPortableKernels.pack_blocks({weights}, true, panel.data(), nothing);
    has_method ? method(product, weights, panel.data()) : bench.kernels.multiply(product, nothing);
  }
}

void try_multiply_pipelined(Bench& bench) {
  const auto multiply = bench.kernels.multiply_pipelined;
  try_method(bench, multiply != nullptr, [=](const PanelProduct& product, const Blocks& weights, Bf16* panel) {
    std::fill_n(panel + kBlockElements, kBlockElements, Bf16{});
    multiply(product, {{{weights}, 1}, {}, true, kPanel, 0, {panel, panel + kBlockElements}});
  });
}

void try_multiply_fed(Bench& bench) {
  const auto multiply = bench.kernels.multiply_fed;
  try_method(bench, multiply != nullptr, [=](const PanelProduct& product, const Blocks&, const Bf16* panel) {
    const auto pack = [panel](Index depth, Index column, Bf16* piece) {
      for (Index k = 0; k < kPiece; k += 2)
        std::copy_n(panel + (depth + k) * kPanel + 2 * column, 2 * kPiece, piece + k * kPiece);
    };
    Prefetcher nothing;
    multiply(product, Feeder::of(pack), nothing);
  });
}

template <bool Transposed>
void try_int16(Bench& bench) {
  const Int16Kernels* int16 = bench.kernels.int16;
  const bool has_method = int16 != nullptr && (!Transposed || int16->multiply_transposed != nullptr);
  try_method(bench, has_method, [=](const PanelProduct& product, const Blocks& weights, const Bf16*) {
    std::vector<Int16Row> codes(product.rows);
    std::vector<std::uint8_t> missed(product.rows);
    Prefetcher nothing;
    int16->pack(product.a, product.rows, product.depth, codes.data());
    if (Transposed) return int16->multiply_transposed(product, codes.data(), weights, missed.data(), nothing);
    int16->multiply(product, codes.data(), missed.data(), nothing);
  });
}

void try_transpose_piece(Bench& bench) {
  const Bf16* block = bench.bf16s(kBlockElements);
  bench.kernels.transpose_piece(block + 2 * kPiece, bench.bf16s(kPiece * kPiece));
}

constexpr Index kGroupColumns = 32;
constexpr Format kFormats[] = {
    {Code::kFp8, ScaleType::kF32, kPanel, kGroupColumns}, {Code::kFp8, ScaleType::kBf16, 1, kGroupColumns},
    {Code::kInt8, ScaleType::kF16, 1, kGroupColumns},     {Code::kInt4, ScaleType::kBf16, 1, kGroupColumns, true},
    {Code::kFp4, ScaleType::kE8M0, 1, kGroupColumns},     {Code::kInt5, ScaleType::kF16, 1, kGroupColumns},
    {Code::kIq4, ScaleType::kF16, 1, kGroupColumns},      {Code::kIq2, ScaleType::kF16, 1, kGroupColumns},
};

// One for each way to 16-bit codes.
constexpr Format kInt16Formats[] = {
    {Code::kFp8, ScaleType::kF32, kPanel, kPanel},           {Code::kInt8, ScaleType::kBf16, 1, kGroupColumns},
    {Code::kInt8, ScaleType::kF16, 1, kGroupColumns},        {Code::kInt4, ScaleType::kBf16, 1, kGroupColumns},
    {Code::kInt4, ScaleType::kBf16, 1, kGroupColumns, true}, {Code::kFp4, ScaleType::kE8M0, 1, kGroupColumns},
    {Code::kInt2, ScaleType::kF16, 1, kGroupColumns},        {Code::kInt3, ScaleType::kF16, 1, kGroupColumns},
    {Code::kInt5, ScaleType::kF16, 1, kGroupColumns},        {Code::kInt6, ScaleType::kF16, 1, kGroupColumns},
    {Code::kIq4, ScaleType::kF16, 1, kGroupColumns},         {Code::kIq2, ScaleType::kF16, 1, kGroupColumns},
};

CodedBlocks coded_block(Bench& bench, const Format& format, bool close_scales = false) {
  const Index bytes = kBlockElements * bits_of(format.code) / 8;
  const Index size = size_of(format.scale_type);
  const Index record = kPanel * (size + 1);
  // Such bytes make moderate scales.
  const int least = format.scale_type == ScaleType::kE8M0 ? 124 : 0x38;
  std::byte* const records = bench.bytes(record * kPanel / kGroupColumns, 7, least);
  for (Index i = 0; close_scales && i < record * kPanel / kGroupColumns; ++i) {
    if (i % record >= kPanel * size) {
      records[i] &= std::byte{15};
    } else if (format.has_offsets()) {
      // Powers of two, since the integers skip the rounding of these weights.
      records[i] = static_cast<std::byte>(i % 2 * (least + i % 3 / 2 * 4));
    } else if (i % size == size - 1) {
      records[i] = static_cast<std::byte>(least + (size == 1 ? i % 3 / 2 : 0));
    }
  }
  return {{bench.bytes(bytes), bytes, bytes, 1},
          format.code,
          {.first = records,
           .bytes = record,
           .type = format.scale_type,
           .per_row = format.group_rows == 1,
           .zero_points = format.zero_points,
           .group_columns = format.group_columns,
           .column_step = kPanel,
           .offsets = format.has_offsets(),
           .middle = static_cast<std::uint8_t>(1 << (bits_of(format.code) - 1))}};
}

// Calls `body(weights, transposed)` for each kind of block that has to be packed.
template <class Body>
void for_each_packing(Bench& bench, const Body& body) {
  body(CodedBlocks{blocks_at(bench.bf16s(kBlockElements), 1)}, true);
  for (const Format& format : kFormats) {
    const CodedBlocks coded = coded_block(bench, format);
    for (const bool transposed : {false, true}) body(coded, transposed);
  }
}

void try_pack_blocks(Bench& bench) {
  for_each_packing(bench, [&](const CodedBlocks& weights, bool transposed) {
    Prefetcher prefetcher(weights.blocks, 2);
    bench.kernels.pack_blocks(weights, transposed, bench.bf16s(kBlockElements), prefetcher);
  });
}

// Each row of the left side picks one step of the depth, so the sums are exact whatever the weights.
void try_multiply_packing(Bench& bench) {
  constexpr Index kRows = 7;
  const Kernels& kernels = bench.kernels;
  std::vector<float> picks(kRows * kPanel);
  for (Index row = 0; row < kRows; ++row) picks[row * (kPanel + 9)] = 1;
  const Rows a = bench.matrix(kernels.operand, kRows, kPanel);
  kernels.copy({picks.data(), DType::kF32, kPanel}, a, kRows, kPanel, kPanel, 1);
  std::vector<Bf16> panel(kBlockElements);
  for_each_packing(bench, [&](const CodedBlocks& weights, bool transposed) {
    const Rows c = bench.matrix(DType::kF32, kRows, kPanel);
    const PanelProduct product{a, panel.data(), c, kRows, kPanel, kPanel, false};
    Prefetcher nothing;
    if (kernels.multiply_packing != nullptr) return kernels.multiply_packing(product, weights, transposed, nothing);
    kernels.pack_blocks(weights, transposed, panel.data(), nothing);
    kernels.multiply(product, nothing);
  });
}

// The scales are within a factor of two, so that none is declined, and the sums are scaled to about 60.
void try_int16_codes(Bench& bench) {
  constexpr Index kRows = 3;
  const Kernels& kernels = bench.kernels;
  const Rows a = bench.matrix(kernels.operand, kRows, kPanel);
  std::vector<Int16Row> codes(kRows);
  if (kernels.int16 != nullptr) kernels.int16->pack(a, kRows, kPanel, codes.data());
  std::vector<Bf16> panel(kBlockElements);
  Prefetcher nothing;
  for (const Format& format : kInt16Formats) {
    const CodedBlocks coded = coded_block(bench, format, true);
    for (const bool transposed : {false, true}) {
      const PanelProduct product{a,      panel.data(), bench.matrix(DType::kF32, kRows, kPanel), kRows, kPanel,
                                 kPanel, false};
      kPortableKernels.pack_blocks(coded, transposed, panel.data(), nothing);
      std::uint8_t missed[kRows] = {};
      if (kernels.int16 == nullptr) {
        kernels.multiply(product, nothing);
      } else {
        kernels.int16->multiply_codes(product, codes.data(), coded, transposed, missed, nothing);
      }
      float largest = 0;
      for (const Bf16 weight : panel) largest = std::max(largest, std::abs(to_float(weight)));
      kPortableKernels.copy(product.c, product.c, kRows, kPanel, kPanel, 4 / largest);
    }
  }
}

// The last row has an outlier, and so a row of remainders.
void try_int8(Bench& bench) {
  const Int8Kernels& int8 = bench.kernels.int8 != nullptr ? *bench.kernels.int8 : kPortableInt8Kernels;
  std::vector<Int8Row> codes(int8_capacity(kOddRows));
  std::vector<std::uint32_t> scratch(kInt8BlockWords);
  Index trial = 0;
  for (const Format& format : kFormats) {
    if (!feeds_int8(format)) continue;
    const CodedBlocks coded = coded_block(bench, format);
    for (const Index rows : {Index{1}, Index{4}, Index{7}, kOddRows}) {
      const Int8Weights weights{coded, ++trial % 2 == 0, trial % 4 < 2};
      const Rows a = bench.matrix(kFloatTypes[trial % 3 % 2], rows, kPanel);
      bench.kernels.copy(a.from(rows - 1), a.from(rows - 1), 1, 1, 1, 1024);
      const Rows c = bench.matrix(DType::kF32, rows + 1, kPanel);
      Prefetcher nothing;
      int8.quantise(a, rows, kOddColumns, weights, codes.data());
      int8.pack_and_multiply({a, nullptr, c, rows, kPanel, kPanel, rows == 4}, codes.data(), weights, scratch.data(),
                             nothing);
    }
  }
}

void try_multiply_codes(Bench& bench) {
  const Rows a = bench.matrix(DType::kF32, kFewRows, kPanel);
  for (const Format& format : kFormats) {
    const CodedBlocks coded = coded_block(bench, format);
    for (Index rows = 1; rows <= kFewRows; ++rows) {
      Prefetcher nothing;
      bench.kernels.multiply_codes(coded, {a, bench.matrix(DType::kF32, kFewRows, kPanel), rows}, nothing);
    }
  }
}

void try_quantise(Bench& bench) {
  constexpr Index kColumns = 56;
  for (const Format& coded : kFormats) {
    if (coded.has_offsets()) continue;
    const Format format{coded.code, ScaleType::kBf16, 1, kColumns, coded.zero_points};
    // These extremes make INT4's scale one, so that a fused multiply-add cannot move a tie.
    const Rows source = bench.matrix(DType::kF32, 1, kColumns);
    source.row<float>(0)[0] = -8;
    source.row<float>(0)[1] = 7;
    std::byte codes[kColumns + kQuantisingSlack] = {};
    std::byte* kept = bench.bytes(kColumns + 4);
    const bool in_range = bench.kernels.quantise(
        {source, 1, kColumns, format, {codes, DType::kU8}, kept, reinterpret_cast<std::uint8_t*>(kept + 2)});
    kept[3] = static_cast<std::byte>(in_range);
    std::copy_n(codes, kColumns * bits_of(format.code) / 8, kept + 4);
  }
}

// Sums of about 60, from codes of about twelve bits.
constexpr float kInt16Error = 0.1F;

// The integers are the same, but not every tier fuses their scaling.
constexpr float kInt8Error = 1e-4F;

constexpr Trial kProductTrials[] = {
    {"multiply", try_multiply},
    {"pack_blocks", try_pack_blocks},
    {"multiply_pipelined", try_multiply_pipelined},
    {"multiply_packing", try_multiply_packing},
    {"multiply_fed", try_multiply_fed},
    {"int16", try_int16<false>, kInt16Error},
    {"int16 transposed", try_int16<true>, kInt16Error},
    {"int16 codes", try_int16_codes, kInt16Error},
    {"int8", try_int8, kInt8Error},
    {"transpose_piece", try_transpose_piece},
    {"multiply_codes", try_multiply_codes, kBf16Step},
    {"quantise", try_quantise},
};

}  // namespace

std::span<const Trial> product_trials() { return kProductTrials; }

}  // namespace kt::check
