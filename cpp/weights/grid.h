#pragma once

#include "weights/coded_matrix.h"
#include "weights/strip.h"

namespace kt {

// One pool's part of one matrix: its blocks, [out block][in block], then their scales, [out block][group].
//
// Blocks and groups are numbered by their place in the whole matrix, since a slice can cut a group.
class Grid {
 public:
  // `out` and `in` count blocks; `columns` is the whole matrix's.
  Grid(const Format& format, Range out, Range in, Index columns);

  Grid at(std::byte* data) const;

  Range out() const { return out_; }
  Range in() const { return in_; }
  // A multiple of the cache line.
  Index bytes() const;

  std::byte* block(Index out_block, Index in_block) const;
  // From the given block to the end of its row (forward) or of its column (backward).
  Strip strip(Direction direction, Index out_block, Index in_block) const;

  // Fills one row of blocks, and its scales. `scratch` is a worker's.
  void store(const Kernels& kernels, const CodedMatrix& matrix, Index out_block, std::byte* scratch) const;

 private:
  Index block_bytes() const { return kBlockElements * bits_of(format_.code) / 8; }
  std::byte* record(Index out_block, Index group) const;
  void store_scales(const CodedMatrix& matrix, Index out_block) const;

  Format format_;
  Range out_;
  Range in_;
  Range groups_;
  Index group_columns_;
  bool per_row_;
  Index record_bytes_ = 0;
  std::byte* data_ = nullptr;
};

}  // namespace kt
