// The kernels that turn GGUF's blocks into those of a packed matrix. They take a span at a time: kFactorColumns columns
// of a panel's rows.
#pragma once

#include "kernels/table.h"

namespace kt {

struct GgufSource {
  const std::byte* first;  // where the span begins in its first row
  Index stride;
  Index rows;   // from that row to the end of the matrix
  Index bytes;  // of a row, from the span to its end
  const std::uint8_t* codebook;
  // The kernel prefetches a span's worth of bytes from each: of later rows, and of the memory that they will go to.
  const std::byte* ahead[2];
};

// The codes are as they lie in the packed blocks. Every scale still has a word to itself, which a pair shares. What
// lies beyond the source is read as blocks of zeros, whose scale or factor is zero.
struct GgufSpan {
  std::uint32_t codes[kFactorColumns / 4 * kPanel];
  std::uint32_t scales[kFactorColumns / 8][kPanel];
  std::uint32_t factors[kPanel];
};

struct GgufType {
  Format format;
  Index block_bytes;
  Index block_columns;
  void (*read)(const GgufSource& source, GgufSpan& span);
  Index entries;  // of its codebook
  Index entry_weights;
};

struct GgufKernels {
  GgufType types[22];
};

}  // namespace kt
