// Products of 8-bit integers: rows of A as codes, by the weights' own codes. Every tier forms the same integer sums.
#pragma once

#include "kernels/table.h"

namespace kt {

// The depth that shares one scale. Its sums stay below 2^24, so FP32 holds them exactly.
inline constexpr Index kInt8Depth = 256;
// A panel is [depth / 4][kPanel] words, each with four steps of the depth: the layout of INT8 weights, of an operand of
// vpdpbusd and of an AMX tile.
inline constexpr Index kInt8BlockWords = kBlockElements / 4;

// Up to kInt8Depth values of one row of A, padded with zeros. Where outliers leave a row's other values few codes, what
// their rounding lost is a further row. All of those follow the rows of A.
struct alignas(64) Int8Row {
  std::int8_t codes[kInt8Depth];  // from -127 to 127
  float scale;                    // NaN if a value is not finite
  std::int32_t start;             // what makes up for unsigned weights: -128 times the sum of the codes
  std::int32_t target;            // the row of the result
  std::int32_t count;             // in the first row: how many there are in all
};

// The room that so many rows of A need. AMX reads whole tiles of it.
KT_INLINE constexpr Index int8_capacity(Index rows) { return round_up(2 * rows, kRowMultiple); }

KT_INLINE constexpr bool feeds_int8(const Format& format) {
  return format.code != Code::kBf16 && format.code != Code::kFp8 && !format.reordered;
}

// Up to kInt8Depth of the depth of one panel, in a format that `feeds_int8`.
//
// With one scale for each row of the matrix, the codes are used as they are. Transposed, those scales run along the
// depth, and are multiplied into A. With groups, each column of the panel takes the largest of its scales, and the
// codes of its other groups shrink to match, using the bits that they have to spare. A format with offsets always
// counts as grouped. There, the largest magnitude that a column's groups can hold becomes 127.
struct Int8Weights {
  CodedBlocks coded;
  bool transposed;
  bool grouped;

  KT_INLINE bool scales_a() const { return transposed && !grouped; }
};

struct alignas(64) Int8Panel {
  float scales[kPanel];
  const std::uint32_t* codes;
};

// Finished sums, [rows][columns], of some of the Int8Rows.
struct Int8Sums {
  const std::int32_t* first;
  Range rows;
  Range columns;
};

// What a PanelProduct's `a` and `panel` are in floating point.
struct Int8Operands {
  const Int8Row* a;
  const Int8Panel& panel;
};

struct Int8Kernels {
  bool pays;              // whether an instruction multiplies bytes faster than wider operands
  bool unsigned_weights;  // whether a panel's codes have 128 added

  // `weights` are those of the same depth, in any panel.
  void (*quantise)(Rows a, Index rows, Index columns, const Int8Weights& weights, Int8Row* to);
  // Makes one pass and fills `scratch`, unless that is null: see `reads_in_place`.
  void (*pack)(const Int8Weights& weights, bool as_unsigned, std::uint32_t* scratch, Int8Panel& to,
               Prefetcher& prefetcher);
  // The product has the full width, and whole blocks of the depth.
  void (*multiply)(const Int8Kernels& self, const PanelProduct& product, const Int8Operands& operands,
                   Prefetcher& prefetcher);
  // The end of a `multiply` that has no vectors of its own: scales sums into the product's c.
  void (*add_sums)(const PanelProduct& product, const Int8Operands& operands, const Int8Sums& sums);
  Index (*passes)(Index rows);

  KT_INLINE bool reads_in_place(const Int8Weights& weights) const {
    return weights.coded.code == Code::kInt8 && !weights.transposed && !weights.grouped && !unsigned_weights;
  }

  // `scratch` has room for a panel.
  KT_INLINE void pack_and_multiply(const PanelProduct& product, const Int8Row* a, const Int8Weights& weights,
                                   void* scratch, Prefetcher& prefetcher) const {
    Int8Panel panel;
    pack(weights, unsigned_weights, reads_in_place(weights) ? nullptr : static_cast<std::uint32_t*>(scratch), panel,
         prefetcher);
    multiply(*this, product, {a, panel}, prefetcher);
  }
};

}  // namespace kt
