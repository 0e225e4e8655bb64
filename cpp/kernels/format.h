// Quantised weights, as the kernels see them. A weight is (code - zero point) x scale, rounded to BF16.
#pragma once

#include <cstdint>

#include "base/view.h"
#include "kernels/prefetcher.h"

namespace kt {

enum class Code : std::uint8_t {
  kBf16,  // the weight itself, without a scale
  kFp8,   // E4M3
  kInt8,
  kInt4,  // unsigned; the zero point is 8 unless the format stores one
  kFp4,   // E2M1
};

enum class ScaleType : std::uint8_t { kF32, kBf16, kF16, kE8M0 };

KT_INLINE constexpr Index bits_of(Code code) {
  if (code == Code::kBf16) return 16;
  return code == Code::kFp8 || code == Code::kInt8 ? 8 : 4;
}

KT_INLINE constexpr Index size_of(ScaleType type) {
  if (type == ScaleType::kF32) return 4;
  return type == ScaleType::kE8M0 ? 1 : 2;
}

// A 32-bit word of codes never spans two groups.
inline constexpr Index kGroupMultiple = 8;

// The decoders fold powers of two into a scale, and round by multiplying. So scales must stay below the second bound,
// and those under the first may give zeros.
inline constexpr float kLeastScale = 0x1p-100F;
inline constexpr float kScaleLimit = 0x1p100F;

// One scale serves a group of group_rows x group_columns weights of an [out, in] matrix.
struct Format {
  Code code = Code::kBf16;
  ScaleType scale_type = ScaleType::kBf16;
  Index group_rows = 1;
  Index group_columns = 0;   // a multiple of kGroupMultiple, or zero for a whole row
  bool zero_points = false;  // one with each scale; kInt4 only

  KT_INLINE bool operator==(const Format&) const = default;
};

// What a block needs for one group of its columns: one scale, or one for each of its rows, then as many bytes of zero
// points if there are any. The records of a row of blocks follow each other.
struct Records {
  const std::byte* first = nullptr;
  Index bytes = 0;  // of each
  ScaleType type = ScaleType::kBf16;
  bool per_row = false;
  bool zero_points = false;
  Index group_columns = 0;
  Index first_column = 0;  // the first block's, counted from the start of the first record's group
  // From one block to the next.
  Index column_step = 0;
  Index byte_step = 0;

  KT_INLINE Records from(Index block) const {
    Records rest = *this;
    rest.first += block * byte_step;
    rest.first_column += block * column_step;
    return rest;
  }

  // The record that holds `column` of the first block.
  KT_INLINE const std::byte* at(Index column) const { return first + (first_column + column) / group_columns * bytes; }
};

// A block of codes is [in / n][out] words, each with n codes of one row, the first in the lowest bits. Then:
// - in 4 bits, the low nibbles of a word hold its first four codes, and the high nibbles the rest;
// - in FP8, every four neighbouring words are regrouped: their first pairs of codes come first, then their second.
struct CodedBlocks {
  Blocks blocks;
  Code code = Code::kBf16;
  Records records{};

  KT_INLINE CodedBlocks some(Range range) const {
    return {{blocks.first + range.begin * blocks.stride, blocks.stride, blocks.bytes, range.size()},
            code,
            records.from(range.begin)};
  }
};

// One row of groups, into the layout of checkpoints.
struct Quantising {
  Rows source;  // BF16 or FP32
  Index rows;
  Index columns;
  Format format;  // with a positive group_columns, and scales other than FP16
  Rows codes;     // bytes; a row must have room for kQuantisingSlack more than `columns`, whatever the code's size
  std::byte* scales;
  std::uint8_t* zero_points;
};

inline constexpr Index kQuantisingSlack = 64;

}  // namespace kt
