#include "gemm/matrix.h"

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
    matrix.record_bytes_ = (matrix.has_scale_per_row() ? kPanel : 1) * bytes;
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
                      .stride = (forward ? 1 : in_blocks_.size()) * block_bytes(),
                      .bytes = block_bytes(),
                      .count = depth.size() / kPanel};
  if (format_.code == Code::kBf16) return {blocks};
  const Records records{.first = record(out_block, groups_.begin),
                        .bytes = record_bytes_,
                        .type = format_.scale_type,
                        .per_row = has_scale_per_row(),
                        .zero_points = format_.zero_points,
                        .group_columns = group_columns(),
                        .first_column = in_block * kPanel - groups_.begin * group_columns(),
                        .column_step = forward ? kPanel : 0,
                        .byte_step = forward ? 0 : groups_.size() * record_bytes_};
  return {blocks, format_.code, records};
}

Index Matrix::bytes() const {
  return round_up(out_blocks_.size() * (in_blocks_.size() * block_bytes() + groups_.size() * record_bytes_),
                  kCacheLine);
}

std::byte* Matrix::block(Index out_block, Index in_block) const {
  const Index number = (out_block - out_blocks_.begin) * in_blocks_.size() + in_block - in_blocks_.begin;
  return static_cast<std::byte*>(rows_.data) + number * block_bytes();
}

std::byte* Matrix::record(Index out_block, Index group) const {
  return block(out_blocks_.end, in_blocks_.begin) +
         ((out_block - out_blocks_.begin) * groups_.size() + group - groups_.begin) * record_bytes_;
}

}  // namespace kt
