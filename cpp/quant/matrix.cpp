#include "quant/matrix.h"

#include <bit>

#include "base/pages.h"

namespace kt {

Matrix Matrix::plain(Rows rows, Index out, Index in) {
  Matrix matrix(out, in);
  matrix.rows_ = rows;
  matrix.plain_ = true;
  return matrix;
}

Matrix Matrix::packed(const Format& format, Index out, Index in) {
  Matrix matrix(out, in);
  matrix.format_ = format;
  if (format.code != Code::kBf16) {
    const Index bytes = size_of(format.scale_type) + (format.zero_points ? 1 : 0);
    matrix.record_bytes_ = (matrix.has_scale_per_row() ? kPanel : 1) * bytes / (is_nibble(format.scale_type) ? 2 : 1);
  }
  return matrix.slice(matrix.out_blocks_, matrix.in_blocks_);
}

Matrix Matrix::slice(Range out_blocks, Range in_blocks) const {
  Matrix part = *this;
  part.out_blocks_ = out_blocks;
  part.in_blocks_ = in_blocks;
  if (format_.code != Code::kBf16) {
    part.groups_ = {in_blocks.begin * kPanel / group_columns(), ceil_div(in_blocks.end * kPanel, group_columns())};
  }
  if (format_.reordered) part.groups_ = {0, ceil_div(in_, group_columns())};
  if (format_.scale_type == ScaleType::kE4M3) {
    part.spans_ = {0, 1};
  } else if (factor_size(format_.scale_type) > 0) {
    part.spans_ = {in_blocks.begin * kPanel / kFactorColumns, ceil_div(in_blocks.end * kPanel, kFactorColumns)};
  }
  return part;
}

Matrix Matrix::at(std::byte* data) const {
  Matrix placed = *this;
  placed.rows_.data = data;
  return placed;
}

Range Matrix::depth(Direction direction) const {
  const bool forward = direction == Direction::kForward;
  const Range blocks = forward ? in_blocks_ : out_blocks_;
  const Index end = blocks.end * kPanel;
  return {blocks.begin * kPanel, plain_ ? lesser(end, forward ? in_ : out_) : end};
}

Submatrix Matrix::submatrix(Direction direction, Range panels, Range depth) const {
  const Index first = panels.begin * kPanel;
  if (direction == Direction::kForward) {
    return {rows_.from(first, depth.begin), lesser(panels.end * kPanel, out_) - first, depth.size()};
  }
  return {rows_.from(depth.begin, first), depth.size(), lesser(panels.end * kPanel, in_) - first};
}

CodedBlocks Matrix::blocks(Direction direction, Index panel, Range depth) const {
  const bool forward = direction == Direction::kForward;
  const Index out_block = forward ? panel : depth.begin / kPanel;
  const Index in_block = forward ? depth.begin / kPanel : panel;
  const Blocks blocks{.first = block(out_block, in_block),
                      .stride = forward ? block_bytes() : row_stride(),
                      .bytes = block_bytes(),
                      .count = depth.size() / kPanel};
  if (format_.code == Code::kBf16) return {blocks};
  Records records{.first = record(out_block, groups_.begin),
                  .bytes = record_bytes_,
                  .type = format_.scale_type,
                  .per_row = has_scale_per_row(),
                  .zero_points = format_.zero_points,
                  .group_columns = group_columns(),
                  .first_column = in_block * kPanel - groups_.begin * group_columns(),
                  .column_step = forward ? kPanel : 0,
                  .byte_step = forward ? 0 : record_row_bytes()};
  if (format_.reordered) records.column_groups = column_groups();
  if (format_.has_offsets()) {
    constexpr int kWholeRow = 31;
    const bool is_centred = format_.code < Code::kIq4 && !is_pair(format_.scale_type);
    const int shift = std::countr_zero(std::size_t{kFactorColumns}) - std::countr_zero<std::size_t>(group_columns());
    records.offsets = true;
    records.middle = is_centred ? 1 << (bits_of(format_.code) - 1) : 0;
    records.span_shift = format_.scale_type == ScaleType::kE4M3 ? kWholeRow : shift;
    records.first_group = groups_.begin & ((1 << shift) - 1);
    records.to_factors = groups_.size() * record_bytes_;
  }
  return {blocks, format_.code, records};
}

Index Matrix::bytes() const {
  const Index order = format_.reordered ? round_up(in_, kPanel) * Index{sizeof(std::uint16_t)} : 0;
  return round_up(out_blocks_.size() * (row_stride() + record_row_bytes()) + order, kCacheLine);
}

// Backward reads a column of blocks. Codes take longer to decode than to fetch, and make do with shallower steps.
Index Matrix::gap_bytes() const {
  const Index row = in_blocks_.size() * block_bytes();
  return format_.code == Code::kBf16 && row % kCacheWay == 0 ? lesser(row / 64, block_bytes() / 2) : 0;
}

std::byte* Matrix::block(Index out_block, Index in_block) const {
  return static_cast<std::byte*>(rows_.data) + (out_block - out_blocks_.begin) * row_stride() +
         (in_block - in_blocks_.begin) * block_bytes();
}

std::byte* Matrix::record(Index out_block, Index group) const {
  return block(out_blocks_.end, in_blocks_.begin) + (out_block - out_blocks_.begin) * record_row_bytes() +
         (group - groups_.begin) * record_bytes_;
}

std::byte* Matrix::factors(Index out_block, Index span) const {
  return record(out_block, groups_.end) + (span - spans_.begin) * kPanel * factor_size(format_.scale_type);
}

std::uint16_t* Matrix::column_groups() const {
  return reinterpret_cast<std::uint16_t*>(record(out_blocks_.end, groups_.begin));
}

}  // namespace kt
