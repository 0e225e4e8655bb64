// The check of a tier at first use. A trial runs one kernel on small inputs, once on the tier in question and once on
// the portable tier.
#include <algorithm>
#include <array>

#include "kernels/check_bench.h"
#include "kernels/dense.h"
#include "kernels/scan.h"
#include "kernels/tiers.h"

namespace kt {
namespace check {
namespace {

constexpr DType kFloatTypes[] = {DType::kBf16, DType::kF32};
// Each takes every width of vector and a single lane.
constexpr Index kOddRows = 29;
constexpr Index kOddColumns = 61;

// For results that are inexact, and may be rounded to BF16 on one side only.
constexpr float kBf16Step = 1.0F / 128;

// A call takes at most one argument from the bench outside braces, since only braces fix the order of evaluation. In
// place of a kernel that the tier lacks, a trial computes the same with others.
struct Trial {
  const char* kernel;
  void (*run)(Bench&);
  float tolerance = 0;
};

template <auto Pack>
void try_pack(Bench& bench) {
  for (const DType type : kFloatTypes) {
    (bench.kernels.*Pack)({bench.matrix(type, kOddColumns, kOddColumns), kOddColumns, kOddRows,
                           bench.bf16s(kBlockElements / 2), kPanel, kPanel / 2});
  }
}

void try_copy(Bench& bench) {
  for (const DType from : kFloatTypes) {
    const Rows source = bench.matrix(from, 2, kPanel);
    for (const DType to : kFloatTypes) {
      bench.kernels.copy(source, bench.matrix(to, 2, kPanel), 2, kOddColumns, kPanel, 0.3F);
    }
  }
}

void try_transpose(Bench& bench) {
  for (const DType from : kFloatTypes) {
    const Rows source = bench.matrix(from, kOddRows, kOddRows);
    for (const DType to : kFloatTypes) {
      bench.kernels.transpose(source, bench.matrix(to, kOddRows, kOddRows), kOddRows, kOddRows);
    }
  }
}

void try_drop(Bench& bench) {
  const std::uint32_t keys[] = {0x12345678, 0xfedcba98};
  for (const DType type : kFloatTypes) {
    bench.kernels.drop(bench.matrix(type, 2, kPanel), 2, kOddColumns, {keys, 5, 0x90000000});
  }
}

void try_sum_rows(Bench& bench) {
  constexpr Index kColumns = kPanel + kOddColumns;
  const float* const rows[] = {bench.floats(kColumns), bench.floats(kColumns), bench.floats(kColumns)};
  const float* weights = bench.floats(3);
  for (const DType type : kFloatTypes)
    bench.kernels.sum_rows(rows, weights, 3, kColumns, bench.matrix(type, 1, kColumns));
}

template <bool Backward>
void try_activations(Bench& bench) {
  constexpr Index kRows = 2;
  const auto operand = [&] { return bench.matrix(bench.kernels.operand, kRows, kPanel); };
  const auto tile = [&] { return bench.floats(kRows * kPanel); };
  for (std::uint8_t kind = 0; kind < Activation::kKinds; ++kind) {
    const Activation activation{Activation::Kind{kind}, 2, 1.702F};
    Bf16* saved = bench.bf16s(kRows * activation.saved_width());
    if constexpr (Backward) {
      bench.kernels.activate_backward(activation, {saved, tile(), tile(), bench.floats(kRows), kRows, operand(),
                                                   operand(), operand(), bench.floats(kRows)});
    } else {
      bench.kernels.activate(activation, {tile(), tile(), kRows, saved, operand()});
    }
  }
}

void try_scan(Bench& bench) {
  constexpr Index kRows = 7;
  constexpr Index kColumns = 15 * kWidthMultiple;  // takes every width of strip
  const scan::Algebra& algebra = *bench.kernels.dense->scan;
  const auto block = [&bench] { return scan::Block{bench.floats(kRows * kColumns), kRows, kColumns, kColumns}; };
  const scan::Block a = block();
  const scan::Block b = block();
  const scan::Scaled scaled{b, bench.floats(kRows)};
  scan::NextRows nothing;
  for (Index rows = 1; rows <= kRows; ++rows) {
    algebra.multiply(a.across(0, rows).transposed(), b, block().down(0, rows), scaled, nothing);
  }
  algebra.solve(a, block().down(0, 3));
  algebra.add({a, scaled.scales, 0}, scaled, block());
  algebra.times(a, b, block(), true);
  algebra.dots(a, b, bench.floats(kRows));
  *bench.floats(1) = algebra.dot(a, b);
  algebra.filter(a, b.down(0, 4), block().down(0, 4));
  const scan::Block derivatives = block();
  algebra.activate(scan::Gate::kSilu, block(), derivatives);
  const scan::Block decays = block();
  algebra.softplus(block(), decays);  // its derivatives lie between 0 and 1
  algebra.exponentiate(block());
  const scan::Block decayed = block().down(0, 6);
  const scan::Block probes{bench.floats(12 * kColumns), 12, kColumns, kColumns};
  algebra.decayed_dots(probes, decays, decayed, {bench.floats(12 * 6), 12, 6, 6});
  algebra.decayed_multiply(a.transposed(), b, decays, block());
}

void try_softmax(Bench& bench) {
  constexpr Index kKeys = 6;
  const DenseKernels& dense = *bench.kernels.dense;
  const auto tile = [&bench] { return bench.floats(kKeys * kPanel); };
  const auto operand = [&bench] { return bench.matrix(bench.kernels.operand, kKeys, kPanel); };
  std::array<std::int32_t, kPanel> begin{};
  std::array<std::int32_t, kPanel> end{};
  for (std::int32_t i = 0; i < kPanel; ++i) end[i] = (begin[i] = i % 3) + i % 5;
  float* const scores = tile();
  float* const factors = bench.floats(kPanel);
  dense.mask_scores(scores, {0, kKeys}, {begin.data(), end.data(), nullptr});
  constexpr std::array<std::uint64_t, 2> kSeen{0x0123456789abcdef, 0xf0f0aaaa5555ffff};
  dense.mask_scores_by_bits(scores, kSeen.size(), kSeen.data());
  dense.softmax_step(
      {scores, kKeys, 1, bench.floats(kPanel), bench.floats(kPanel), bench.bf16s(kKeys * kPanel), factors});
  dense.softmax_gradient({scores, tile(), kKeys, 0.5F, 0.25F, bench.floats(kPanel), bench.floats(kPanel), operand(),
                          operand(), bench.bf16s(kKeys * kPanel)});
  std::fill_n(scores, kKeys * kPanel, 1.0F);
  dense.scale_columns(scores, kKeys, factors);
  dense.add_rectified(tile(), kKeys, bench.floats(kKeys), bench.floats(kPanel));
}

void try_gates(Bench& bench, Rows x, Index count) {
  const DenseKernels& dense = *bench.kernels.dense;
  const auto row = [&] { return bench.bf16s(kOddColumns); };
  const auto rows = [&] { return bench.matrix(DType::kBf16, count, kOddColumns); };
  const Rows bias = bench.matrix(DType::kF32, count, kOddColumns);
  dense.swiglu({row(), row(), 3, kOddColumns, row()});
  dense.swiglu({row(), row(), 3, kOddColumns, row(), row(), row()});
  dense.mix_rows({{{bench.floats(count * count), x, count}, {nullptr, rows(), count}}, count, kOddColumns, rows()});
  dense.gated_mean({x, rows(), count, kOddColumns, row()});
  dense.gated_mean({x, rows(), count, kOddColumns, row(), rows(), rows()});
  dense.pool_rows({{{x, rows(), bias}, {rows(), rows(), bias}}, 2, count, kOddColumns, row()});
  dense.pool_rows({{{x, rows(), bias, rows(), rows()}, {}}, 1, count, kOddColumns, row()});
}

void try_tokens(Bench& bench) {
  constexpr Index kRows = 2;
  const DenseKernels& dense = *bench.kernels.dense;
  for (const DType type : kFloatTypes) {
    const auto rows = [&] { return bench.matrix(type, kRows, kOddColumns); };
    const Rows x = rows();
    float* const weights = bench.floats(kOddColumns);
    if (type == DType::kBf16) {
      dense.dot_rows(x, x, kRows, kOddColumns, bench.floats(kRows));
      try_gates(bench, x, kRows);
    }
    for (const bool other : {false, true}) {
      dense.normalise({x, weights, 0.5F, kRows, kOddColumns, rows(), other ? rows() : Rows()});
      dense.rotate({x, rows(), weights, weights + 1, kRows, kOddRows, kOddColumns, other, !other});
      const Score score = dense.score({rows(), kOddColumns, 3, 0.5F, other ? 2.0F : 0.0F, true, 8});
      std::ranges::copy(
          std::array{score.log_probability, score.entropy, score.mean_logit, static_cast<float>(score.best)},
          bench.floats(4));
    }
  }
}

void try_thin(Bench& bench) {
  const DenseKernels& dense = *bench.kernels.dense;
  for (const DType type : kFloatTypes) {
    for (const Index rows : {1, 2, 7}) {
      const ThinTerm term{bench.matrix(DType::kF32, rows, kOddColumns), bench.matrix(type, kOddRows, kOddColumns),
                          kOddColumns};
      dense.multiply_thin({{term, term}, rows, kOddRows, bench.matrix(DType::kF32, rows, kOddRows)});
      dense.add_thin({term.x, term.matrix, kOddRows}, rows, kOddColumns, bench.matrix(DType::kF32, rows, kOddColumns));
    }
  }
  const Exponentials found = dense.exponentiate(bench.floats(kOddColumns), kOddColumns);
  std::ranges::copy(std::array{found.maximum, found.sum}, bench.floats(2));
}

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
  for (const Index rows : {5, 9, 24, 41}) {
    const Rows c = bench.matrix(DType::kF32, rows + 1, kPanel);
    const PanelProduct product{a, panel.data(), c, rows, 2 * kPanel, kPanel, rows != 5 && rows != 41};
    kPortableKernels.pack_blocks({weights}, true, panel.data(), bench.nothing);
    has_method ? method(product, weights, panel.data()) : bench.kernels.multiply(product, bench.nothing);
  }
}

void try_multiply_pipelined(Bench& bench) {
  const auto multiply = bench.kernels.multiply_pipelined;
  try_method(bench, multiply != nullptr, [&](const PanelProduct& product, const Blocks& weights, Bf16* panel) {
    std::fill_n(panel + kBlockElements, kBlockElements, Bf16{});
    multiply(product, {{{weights}, 1}, {}, true, kPanel, 0, {panel, panel + kBlockElements}});
  });
}

void try_multiply_fed(Bench& bench) {
  const auto multiply = bench.kernels.multiply_fed;
  try_method(bench, multiply != nullptr, [&](const PanelProduct& product, const Blocks&, const Bf16* panel) {
    const auto pack = [panel](Index depth, Index column, Bf16* piece) {
      for (Index k = 0; k < kPiece; k += 2)
        std::copy_n(panel + (depth + k) * kPanel + 2 * column, 2 * kPiece, piece + k * kPiece);
    };
    multiply(product, Feeder::of(pack), bench.nothing);
  });
}

template <bool Transposed>
void try_int16(Bench& bench) {
  const Int16Kernels* int16 = bench.kernels.int16;
  const bool has_method = int16 != nullptr && (!Transposed || int16->multiply_transposed != nullptr);
  try_method(bench, has_method, [&](const PanelProduct& product, const Blocks& weights, const Bf16*) {
    std::vector<Int16Row> codes(product.rows);
    std::vector<std::uint8_t> missed(product.rows);
    int16->pack(product.a, product.rows, product.depth, codes.data());
    if (Transposed) return int16->multiply_transposed(product, codes.data(), weights, missed.data(), bench.nothing);
    int16->multiply(product, codes.data(), missed.data(), bench.nothing);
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
    if (kernels.multiply_packing != nullptr)
      return kernels.multiply_packing(product, weights, transposed, bench.nothing);
    kernels.pack_blocks(weights, transposed, panel.data(), bench.nothing);
    kernels.multiply(product, bench.nothing);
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
  for (const Format& format : kInt16Formats) {
    const CodedBlocks coded = coded_block(bench, format, true);
    for (const bool transposed : {false, true}) {
      const PanelProduct product{a,      panel.data(), bench.matrix(DType::kF32, kRows, kPanel), kRows, kPanel,
                                 kPanel, false};
      kPortableKernels.pack_blocks(coded, transposed, panel.data(), bench.nothing);
      std::uint8_t missed[kRows] = {};
      if (kernels.int16 == nullptr) {
        kernels.multiply(product, bench.nothing);
      } else {
        kernels.int16->multiply_codes(product, codes.data(), coded, transposed, missed, bench.nothing);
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
      const Int8Weights weights{coded, ++trial % 2 == 0, format.has_offsets() || trial % 4 < 2};
      const Rows a = bench.matrix(kFloatTypes[trial % 3 % 2], rows, kPanel);
      bench.kernels.copy(a.from(rows - 1), a.from(rows - 1), 1, 1, 1, 1024);
      const Rows c = bench.matrix(DType::kF32, rows + 1, kPanel);
      int8.quantise(a, rows, kOddColumns, weights, codes.data());
      int8.pack_and_multiply({a, nullptr, c, rows, kPanel, kPanel, rows == 4}, codes.data(), weights, scratch.data(),
                             bench.nothing);
    }
  }
}

void try_multiply_codes(Bench& bench) {
  const Rows a = bench.matrix(DType::kF32, kFewRows, kPanel);
  for (const Format& format : kFormats) {
    const CodedBlocks coded = coded_block(bench, format);
    for (Index rows = 1; rows <= kFewRows; ++rows) {
      bench.kernels.multiply_codes(
          coded, {a, nullptr, bench.matrix(DType::kF32, kFewRows, kPanel), rows, kPanel, kPanel, true}, bench.nothing);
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

constexpr Trial kTrials[] = {
    {"pack_rows", try_pack<&Kernels::pack_rows>},
    {"pack_columns", try_pack<&Kernels::pack_columns>},
    {"copy", try_copy},
    {"transpose", try_transpose},
    {"drop", try_drop},
    {"sum_rows", try_sum_rows},
    {"activate", try_activations<false>, kBf16Step},
    {"activate_backward", try_activations<true>, kBf16Step},
    {"softmax", try_softmax, kBf16Step},
    {"tokens", try_tokens, kBf16Step},
    {"thin", try_thin, kBf16Step},
    {"scan", try_scan, kBf16Step},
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
}  // namespace check

const char* first_faulty_kernel(const Kernels& kernels) {
  const KernelScope scope(kernels);
  for (const check::Trial& trial : check::kTrials) {
    check::Bench tier(kernels);
    check::Bench portable(kPortableKernels);
    trial.run(tier);
    trial.run(portable);
    if (!tier.agrees_with(portable, trial.tolerance)) return trial.kernel;
  }
  return nullptr;
}

}  // namespace kt
