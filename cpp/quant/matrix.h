#pragma once

#include "kernels/table.h"

namespace kt {

inline constexpr Index kMaxFeatures = Index{1} << 17;
// Blocks at multiples of this from each other compete for the same sets of L2, and are evicted before their use.
inline constexpr Index kCacheWay = Index{128} << 10;

// Forward multiplies by a matrix's transpose, backward by the matrix itself.
enum class Direction : std::uint8_t { kForward, kBackward };

// Some rows and columns of a plain matrix, as they lie.
struct Submatrix {
  Rows rows;
  Index count = 0;
  Index length = 0;
};

// A view of an [out, in] matrix in any format, or of a slice of its blocks.
//
// A plain one is the caller's rows, BF16 or FP32. A packed one is padded with zeros to blocks of kPanel x kPanel, and
// holds its blocks, [out block][in block], with a gap after each row of them; then for each out block the records of
// its groups and the factors of their spans, then the group of each column if it is reordered. A BF16 block is
// [in / 2][out][2].
// Blocks and groups are numbered by their place in the whole matrix, since a slice can cut a group.
class Matrix {
 public:
  Matrix() = default;
  static Matrix plain(Rows rows, Index out, Index in);
  // Without memory, until it is placed `at` some.
  static Matrix packed(const Format& format, Index out, Index in);

  // The ranges count blocks. A packed slice has memory of its own.
  Matrix slice(Range out_blocks, Range in_blocks) const;
  Matrix at(std::byte* data) const;

  bool is_plain() const { return plain_; }
  const Format& format() const { return format_; }
  Index out() const { return out_; }
  Index in() const { return in_; }
  Range out_blocks() const { return out_blocks_; }
  Range in_blocks() const { return in_blocks_; }

  // The slice's part of the dimension that a product sums over, with a packed matrix's padding.
  Range depth(Direction direction) const;
  // The slice's panels of a product's columns.
  Range panels(Direction direction) const { return direction == Direction::kForward ? out_blocks_ : in_blocks_; }

  // Of a plain matrix.
  Submatrix submatrix(Direction direction, Range panels, Range depth) const;

  // Of a packed matrix. Its bytes are a multiple of the cache line.
  CodedBlocks blocks(Direction direction, Index panel, Range depth) const;
  Index bytes() const;
  Index block_bytes() const { return kBlockElements * bits_of(format_.code) / 8; }
  Index gap_bytes() const;
  Index row_stride() const { return in_blocks_.size() * block_bytes() + gap_bytes(); }
  std::byte* block(Index out_block, Index in_block) const;
  Range groups() const { return groups_; }
  bool has_scale_per_row() const { return format_.group_rows % kPanel != 0; }
  Index record_bytes() const { return record_bytes_; }
  std::byte* record(Index out_block, Index group) const;
  Range spans() const { return spans_; }
  std::byte* factors(Index out_block, Index span) const;
  std::uint16_t* column_groups() const;

 private:
  Matrix(Index out, Index in)
      : out_(out), in_(in), out_blocks_{0, ceil_div(out, kPanel)}, in_blocks_{0, ceil_div(in, kPanel)} {}

  Index group_columns() const { return format_.group_columns > 0 ? format_.group_columns : round_up(in_, kPanel); }
  Index record_row_bytes() const {
    return groups_.size() * record_bytes_ + spans_.size() * kPanel * factor_size(format_.scale_type);
  }

  Rows rows_;  // only `data`, if packed
  bool plain_ = false;
  Format format_;
  Index out_ = 0;
  Index in_ = 0;
  Range out_blocks_;
  Range in_blocks_;
  Range groups_;
  Range spans_;
  Index record_bytes_ = 0;
};

}  // namespace kt
