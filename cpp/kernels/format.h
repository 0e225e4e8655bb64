// Quantised weights, as the kernels see them. A weight is (code - zero point) x scale - offset, rounded to BF16.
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
  // Unsigned. The zero point is the middle of the range, or zero where the scales come with offsets.
  kInt2,
  kInt3,
  kInt5,
  kInt6,
  kIq4,    // one of the sixteen values of GGUF's IQ4 types
  kNvFp4,  // E2M1, whose scales are not powers of two
  // A sign above one of the magnitudes that the codebooks of these GGUF types hold.
  kIq2,  // three bits
  kIq3Xxs,
  kIq3S,
};

inline constexpr int kCodeCount = static_cast<int>(Code::kIq3S) + 1;

enum class ScaleType : std::uint8_t {
  kF32,
  kBf16,
  kF16,
  kE8M0,
  kF16Pair,  // a scale and then an offset
  // These are multiplied by a factor: in FP16 for each kFactorColumns columns of a row...
  kI8,
  kU8Pair,      // a scale and then an offset, each with a factor of its own
  kU4Pair,      // the same in one byte
  kOdd4,        // four bits n, for (2 n + 1) / 8
  kSignedOdd4,  // four bits n, for 2 n - 15; the zero point is 7/8
  kE4M3,        // ...or in FP32 for the whole row
};

inline constexpr Index kFactorColumns = 256;

KT_INLINE constexpr Index bits_of(Code code) {
  if (code == Code::kBf16) return 16;
  if (code == Code::kInt2) return 2;
  if (code == Code::kInt3 || code == Code::kIq2) return 3;
  if (code == Code::kInt5 || code == Code::kInt6) return code == Code::kInt5 ? 5 : 6;
  return code == Code::kFp8 || code == Code::kInt8 ? 8 : 4;
}

// Those in the first plane, of a code with fewer than eight: see CodedBlocks.
KT_INLINE constexpr Index low_bits_of(Code code) { return bits_of(code) < 4 ? 2 : 4; }

// Outside a packed matrix, where a scale of four bits has a byte to itself.
KT_INLINE constexpr Index size_of(ScaleType type) {
  if (type == ScaleType::kF32 || type == ScaleType::kF16Pair) return 4;
  return type == ScaleType::kBf16 || type == ScaleType::kF16 || type == ScaleType::kU8Pair ? 2 : 1;
}

KT_INLINE constexpr bool is_pair(ScaleType type) {
  return type == ScaleType::kF16Pair || type == ScaleType::kU8Pair || type == ScaleType::kU4Pair;
}

KT_INLINE constexpr bool is_nibble(ScaleType type) {
  return type == ScaleType::kOdd4 || type == ScaleType::kSignedOdd4;
}

// The bytes of the factors that some scales share.
KT_INLINE constexpr Index factor_size(ScaleType type) {
  if (type == ScaleType::kI8 || is_nibble(type)) return 2;
  return type > ScaleType::kI8 ? 4 : 0;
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
  bool reordered = false;    // each matrix says which group each column belongs to; kInt4 and kInt8 only

  // Whether the decoders take a weight as value x scale - offset. The zero point is then part of the offset.
  KT_INLINE constexpr bool has_offsets() const { return code > Code::kFp4 || scale_type >= ScaleType::kF16Pair; }

  KT_INLINE bool operator==(const Format&) const = default;
};

// What a block needs for one group of its columns: one scale, or one for each of its rows, then as many bytes of zero
// points if there are any. The records of a row of blocks follow each other, and then come its factors, if any: for
// each span of groups, those of every row's scales, then those of its offsets. Scales of four bits lie in the low
// nibbles for the first half of the rows, and in the high nibbles of the same bytes for the rest.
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
  const std::uint16_t* column_groups = nullptr;  // of a reordered format; `first_column` counts from its start
  // The rest is for formats with offsets.
  bool offsets = false;
  std::uint8_t middle = 0;       // the zero point
  std::uint8_t span_shift = 0;   // a span has this power of two of groups
  std::uint8_t first_group = 0;  // the first record's place in its span
  std::uint32_t to_factors = 0;  // bytes from `first`

  KT_INLINE Records from(Index block) const {
    Records rest = *this;
    rest.first += block * byte_step;
    rest.first_column += block * column_step;
    return rest;
  }

  // Of record number `group`, in the row of records that begins at `row`.
  KT_INLINE const std::byte* factors(const std::byte* row, Index group) const {
    constexpr Index kRows = 64;
    return row + to_factors + ((first_group + group) >> span_shift) * kRows * factor_size(type);
  }
};

// A block of codes is [in / n][out] words, each with n codes of one row, the first in the lowest bits. Then:
// - in 4 bits, the low nibbles of a word hold its first four codes, and the high nibbles the rest;
// - codes of 2, 3, 5 or 6 bits are cut into planes: first their low 2 or 4 bits, then any others. As with nibbles, each
//   four inputs take the same bits of a word's four bytes, and the next four the bits above;
// - in FP8, every four neighbouring words are regrouped: their first pairs of codes come first, then their second.
struct CodedBlocks {
  Blocks blocks;
  Code code = Code::kBf16;
  Records records{};

  KT_INLINE const std::uint32_t* words(Index block) const { return blocks.at<std::uint32_t>(block); }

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
