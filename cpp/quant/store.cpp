#include "quant/store.h"

#include <array>
#include <cstring>

namespace kt {
namespace {

// Puts the first halves of every four words before their second halves.
void regroup_pairs(std::byte* codes, Index bytes) {
  using Eight [[gnu::vector_size(16)]] = std::uint16_t;
  for (auto* at = reinterpret_cast<Eight*>(codes); bytes > 0; bytes -= sizeof(Eight), ++at) {
    // Two riffles, which every baseline has an instruction for.
    for (int round = 0; round < 2; ++round) {
      const Eight upper = __builtin_shufflevector(*at, *at, 4, 5, 6, 7, 4, 5, 6, 7);
      *at = __builtin_shufflevector(*at, upper, 0, 8, 1, 9, 2, 10, 3, 11);
    }
  }
}

// Nibble i of each word goes to byte i % 4.
void regroup_nibbles(std::byte* codes, Index bytes) {
  auto* const words = reinterpret_cast<std::uint32_t*>(codes);
  const auto exchange = [](std::uint32_t word, std::uint32_t mask, int distance) {
    const std::uint32_t difference = (word ^ word >> distance) & mask;
    return word ^ difference ^ difference << distance;
  };
  for (Index i = 0; i < bytes / 4; ++i) words[i] = exchange(exchange(words[i], 0x0000ff00, 8), 0x00f000f0, 4);
}

// A column of a matrix, into adjacent elements.
template <Index Size>
void gather(const View& matrix, Index column, Range rows, Index group_rows, std::byte* to) {
  const auto* from = static_cast<const std::byte*>(matrix.data) + column * Size;
  for (Index row = rows.begin; row < rows.end; ++row, to += Size) {
    std::memcpy(to, from + (group_rows == 1 ? row : row / group_rows) * matrix.stride[0], Size);
  }
}

// The same for scales of four bits, into a record of zeros.
void gather_nibbles(const View& matrix, Index column, Range rows, Index /*group_rows*/, std::byte* to) {
  constexpr Index kHalf = kPanel / 2;
  for (Index i = 0; i < rows.size(); ++i)
    to[i % kHalf] |= (matrix.rows().row<std::byte>(rows.begin + i)[column] & std::byte{15}) << i / kHalf * 4;
}

void store_scales(const Matrix& matrix, Index out_block, const CodedMatrix& source) {
  const Format& format = matrix.format();
  const Range groups = matrix.groups();
  const Index size = size_of(format.scale_type);
  const auto gather_scales =
      is_nibble(format.scale_type) ? gather_nibbles : std::array{gather<1>, gather<2>, gather<4>}[size / 2];
  const Index first = out_block * kPanel;
  const Range rows{first, lesser(first + (matrix.has_scale_per_row() ? kPanel : 1), matrix.out())};
  std::memset(matrix.record(out_block, groups.begin), 0, groups.size() * matrix.record_bytes());
  for (Index group = groups.begin; group < lesser(groups.end, source.scales.shape[1] / size); ++group) {
    std::byte* const to = matrix.record(out_block, group);
    gather_scales(source.scales, group, rows, format.group_rows, to);
    if (format.zero_points) gather<1>(source.zero_points, group, rows, format.group_rows, to + kPanel * size);
  }
}

void store_factors(const Matrix& matrix, Index out_block, const View& factors) {
  const ScaleType type = matrix.format().scale_type;
  const Range rows{out_block * kPanel, lesser((out_block + 1) * kPanel, matrix.out())};
  const Index kinds = is_pair(type) ? 2 : 1;
  const Index size = factor_size(type) / kinds;
  for (Index span = matrix.spans().begin; span < matrix.spans().end; ++span) {
    std::byte* const to = matrix.factors(out_block, span);
    std::memset(to, 0, kPanel * factor_size(type));
    for (Index kind = 0; kind < kinds; ++kind)
      (size == 2 ? gather<2> : gather<4>)(factors, span * kinds + kind, rows, 1, to + kind * kPanel * size);
  }
}

void store_column_groups(const Matrix& matrix, const View& groups) {
  const auto* from = static_cast<const std::int64_t*>(groups.data);
  for (Index column = 0; column < round_up(matrix.in(), kPanel); ++column)
    matrix.column_groups()[column] = column < matrix.in() ? from[column] : 0;
}

}  // namespace

// The weights are checked as packed, while they are in cache.
bool store_weights(const Kernels& kernels, const Matrix& matrix, Index out_block, const View& source) {
  const bool transposed = !source.has_unit_stride(1);
  const Rows rows{source.data, source.type, source.stride[transposed ? 1 : 0]};
  const Range depth = matrix.depth(Direction::kForward);
  const Index out = out_block * kPanel;
  auto* const panel = reinterpret_cast<Bf16*>(matrix.block(out_block, matrix.in_blocks().begin));
  const auto pack = transposed ? kernels.pack_rows : kernels.pack_columns;
  pack({.source = transposed ? rows.from(depth.begin, out) : rows.from(out, depth.begin),
        .depth = lesser(depth.end, matrix.in()) - depth.begin,
        .width = lesser(kPanel, matrix.out() - out),
        .panel = panel,
        .padded_depth = depth.size(),
        .padded_width = kPanel});
  return !any_reaches<std::uint16_t>(panel, depth.size() * kPanel, 0x7fff, 0x7f80);
}

// A block of codes is the transpose of a checkpoint's words, just as a BF16 block is of its pairs, so the same kernel
// packs both. The padding gets the code zero, and whole rows or groups of it the scale zero. What is left of an INT4
// group decodes to finite values, which only ever meet zeros or land in padding.
void store_codes(const Kernels& kernels, const Matrix& matrix, Index out_block, const CodedMatrix& source,
                 std::byte* scratch) {
  constexpr Index kBlocksAtOnce = 16;
  const Index row_bytes = matrix.block_bytes() / kPanel;
  const Range in = matrix.in_blocks();
  const Code code = matrix.format().code;
  const Index rows = lesser(kPanel, matrix.out() - out_block * kPanel);
  for (Index in_block = in.begin; in_block < in.end; in_block += kBlocksAtOnce) {
    const Index padded = lesser(kBlocksAtOnce, in.end - in_block) * row_bytes;
    const Index bytes = lesser(padded, source.codes.shape[1] - in_block * row_bytes);
    const Rows from = source.codes.rows().from(out_block * kPanel, in_block * row_bytes);
    for (Index row = 0; row < rows; ++row) {
      std::memcpy(scratch + row * padded, from.row<std::byte>(row), bytes);
      std::memset(scratch + row * padded + bytes, 0, padded - bytes);
    }
    std::byte* const codes = matrix.block(out_block, in_block);
    kernels.pack_columns({.source = {scratch, DType::kBf16, padded / 2},
                          .depth = padded / 2,
                          .width = rows,
                          .panel = reinterpret_cast<Bf16*>(codes),
                          .padded_depth = padded / 2,
                          .padded_width = kPanel});
    if (code == Code::kFp8) regroup_pairs(codes, padded * kPanel);
    if (bits_of(code) == 4) regroup_nibbles(codes, padded * kPanel);
  }
  store_scales(matrix, out_block, source);
  store_factors(matrix, out_block, source.factors);
  if (matrix.format().reordered && out_block == matrix.out_blocks().begin)
    store_column_groups(matrix, source.column_groups);
}

void load_weights(const Kernels& kernels, const Matrix& matrix, Index out_block, Rows target) {
  const Range depth = matrix.depth(Direction::kForward);
  const Index outs = lesser(kPanel, matrix.out() - out_block * kPanel);
  for (Index first = depth.begin; first < depth.end; first += kPanel) {
    const Rows to = target.from(out_block * kPanel, first);
    const Index ins = lesser(kPanel, matrix.in() - first);
    const CodedBlocks weights = matrix.blocks(Direction::kForward, out_block, {first, first + kPanel});
    alignas(kCacheLine) Bf16 decoded[kBlockElements];
    Prefetcher nothing;
    const bool coded = weights.code != Code::kBf16;
    if (coded) kernels.pack_blocks(weights, false, decoded, nothing);
    const Bf16* block = coded ? decoded : reinterpret_cast<const Bf16*>(weights.blocks.first);
    for (Index out = 0; out < outs; ++out) {
      for (Index in = 0; in < ins; ++in) to.row<Bf16>(out)[in] = block[(in / 2 * kPanel + out) * 2 + in % 2];
    }
  }
}

}  // namespace kt
