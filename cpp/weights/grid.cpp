#include "weights/grid.h"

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

}  // namespace

Grid::Grid(const Format& format, Range out, Range in, Index columns)
    : format_(format),
      out_(out),
      in_(in),
      group_columns_(format.group_columns > 0 ? format.group_columns : round_up(columns, kPanel)),
      per_row_(format.group_rows % kPanel != 0) {
  if (format.code == Code::kBf16) return;
  groups_ = {in.begin * kPanel / group_columns_, ceil_div(in.end * kPanel, group_columns_)};
  record_bytes_ = (per_row_ ? kPanel : 1) * (size_of(format.scale_type) + (format.zero_points ? 1 : 0));
}

Grid Grid::at(std::byte* data) const {
  Grid placed = *this;
  placed.data_ = data;
  return placed;
}

Index Grid::bytes() const {
  return round_up(out_.size() * (in_.size() * block_bytes() + groups_.size() * record_bytes_), kCacheLine);
}

std::byte* Grid::block(Index out_block, Index in_block) const {
  return data_ + ((out_block - out_.begin) * in_.size() + in_block - in_.begin) * block_bytes();
}

std::byte* Grid::record(Index out_block, Index group) const {
  return block(out_.end, in_.begin) +
         ((out_block - out_.begin) * groups_.size() + group - groups_.begin) * record_bytes_;
}

Strip Grid::strip(Direction direction, Index out_block, Index in_block) const {
  const bool forward = direction == Direction::kForward;
  const Blocks blocks{.first = block(out_block, in_block),
                      .stride = (forward ? 1 : in_.size()) * block_bytes(),
                      .bytes = block_bytes(),
                      .count = forward ? in_.end - in_block : out_.end - out_block};
  const Records records{.first = record(out_block, groups_.begin),
                        .bytes = record_bytes_,
                        .type = format_.scale_type,
                        .per_row = per_row_,
                        .zero_points = format_.zero_points,
                        .group_columns = group_columns_,
                        .first_column = in_block * kPanel - groups_.begin * group_columns_,
                        .column_step = forward ? kPanel : 0,
                        .byte_step = forward ? 0 : groups_.size() * record_bytes_};
  return {{blocks, format_.code, records}, direction, (forward ? in_block : out_block) * kPanel};
}

// A block of codes is the transpose of a checkpoint's words, just as a BF16 block is of its pairs, so the same kernel
// packs both. The padding gets the code zero, and whole rows or groups of it the scale zero. What is left of an INT4
// group decodes to finite values, which only ever meet zeros or land in padding.
void Grid::store(const Kernels& kernels, const CodedMatrix& matrix, Index out_block, std::byte* scratch) const {
  constexpr Index kBlocksAtOnce = 16;
  const Index row_bytes = block_bytes() / kPanel;
  const Index rows = lesser(kPanel, matrix.codes.shape[0] - out_block * kPanel);
  for (Index in_block = in_.begin; in_block < in_.end; in_block += kBlocksAtOnce) {
    const Index padded = lesser(kBlocksAtOnce, in_.end - in_block) * row_bytes;
    const Index bytes = lesser(padded, matrix.codes.shape[1] - in_block * row_bytes);
    const Rows source = matrix.codes.rows().from(out_block * kPanel, in_block * row_bytes);
    for (Index row = 0; row < rows; ++row) {
      std::memcpy(scratch + row * padded, source.row<std::byte>(row), bytes);
      std::memset(scratch + row * padded + bytes, 0, padded - bytes);
    }
    std::byte* const codes = block(out_block, in_block);
    kernels.pack_columns({.source = {scratch, DType::kBf16, padded / 2},
                          .depth = padded / 2,
                          .width = rows,
                          .panel = reinterpret_cast<Bf16*>(codes),
                          .padded_depth = padded / 2,
                          .padded_width = kPanel});
    if (format_.code == Code::kFp8) regroup_pairs(codes, padded * kPanel);
    if (bits_of(format_.code) == 4) regroup_nibbles(codes, padded * kPanel);
  }
  store_scales(matrix, out_block);
}

void Grid::store_scales(const CodedMatrix& matrix, Index out_block) const {
  const Index size = size_of(format_.scale_type);
  const auto gather_scales = std::array{gather<1>, gather<2>, gather<4>}[size / 2];
  const Index first = out_block * kPanel;
  const Range rows{first, lesser(first + (per_row_ ? kPanel : 1), matrix.codes.shape[0])};
  std::memset(record(out_block, groups_.begin), 0, groups_.size() * record_bytes_);
  for (Index group = groups_.begin; group < lesser(groups_.end, matrix.scales.shape[1] / size); ++group) {
    std::byte* const to = record(out_block, group);
    gather_scales(matrix.scales, group, rows, format_.group_rows, to);
    if (format_.zero_points) gather<1>(matrix.zero_points, group, rows, format_.group_rows, to + kPanel * size);
  }
}

}  // namespace kt
