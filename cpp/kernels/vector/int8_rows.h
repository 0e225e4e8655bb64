// Rows of A as 8-bit integers. No float is added to a product on the way to a code, so a fused multiply-add cannot make
// one tier's codes differ from another's.
#pragma once

#include "kernels/int8.h"
#include "kernels/vector/groups.h"

namespace kt::vector {
namespace {

// A row whose codes are on average smaller than this gets a row of remainders. docs/int8.md has the measurements.
constexpr Index kLeastMeanCode = 4;
constexpr int kRemainderBits = 7;
constexpr Index kRowsAhead = 3;

// Magnitudes are ordered as integers, with Inf and NaN last.
template <class T>
KT_INLINE float scale_values(const T* from, const float* factors, Index columns, float* __restrict to) {
  auto greatest = bits<std::int32_t>(kLeastScale);
  for (Index k = 0; k < columns; ++k) {
    if constexpr (std::is_same_v<T, Bf16>) {
      to[k] = to_float(from[k]) * factors[k];
    } else {
      to[k] = from[k] * factors[k];
    }
    greatest = larger(bits<std::int32_t>(to[k]) & 0x7fffffff, greatest);
  }
  return bits<float>(greatest);
}

// These loops are left to the compiler's vectoriser, which narrows as well as intrinsics would.
template <int N>
void quantise_rows(Rows a, Index rows, Index columns, const Int8Weights& weights, Int8Row* __restrict to) {
  alignas(kCacheLine) float factors[kInt8Depth];
  alignas(kCacheLine) float values[kInt8Depth] = {};
  for (float& factor : factors) factor = 1;
  for (Index block = 0; weights.scales_a() && block < weights.coded.blocks.count; ++block) {
    Group group;
    load_group<N, false>(weights.coded.records, weights.coded.records.from(block).first, 1, group);
    __builtin_memcpy(factors + block * kPanel, group.scales, sizeof(group.scales));
  }

  auto count = static_cast<std::int32_t>(rows);
  for (std::int32_t row = 0; row < rows; ++row) {
    // A step of a row is too short for the hardware's prefetcher.
    if (row + kRowsAhead < rows) {
      const auto* const ahead = with_type(
          a.type, [&]<class T>(T) KT_LAMBDA { return reinterpret_cast<std::byte*>(a.row<T>(row + kRowsAhead)); });
      for (Index byte = 0; byte < columns * size_of(a.type); byte += kCacheLine) prefetch_to_l2(ahead + byte);
    }
    const float greatest =
        with_type(a.type, [&]<class T>(T) KT_LAMBDA { return scale_values(a.row<T>(row), factors, columns, values); });
    if (!(greatest < __builtin_inff())) {
      to[row] = {.codes = {}, .scale = __builtin_nanf(""), .start = 0, .target = row, .count = 0};
      continue;
    }
    const float inverse = (127 << kRemainderBits) / greatest;
    const auto fine = [&](Index k) KT_LAMBDA { return static_cast<std::int16_t>(values[k] * inverse); };
    const auto coarse = [&](Index k) KT_LAMBDA {
      return static_cast<std::int16_t>(static_cast<std::int16_t>(fine(k) + (1 << (kRemainderBits - 1))) >>
                                       kRemainderBits);
    };
    const auto fill = [&](Int8Row& of, float scale, const auto& code_of) KT_LAMBDA {
      std::int16_t sum = 0;
      std::int16_t magnitudes = 0;
      for (Index k = 0; k < kInt8Depth; ++k) {
        const auto code = static_cast<std::int16_t>(code_of(k));
        of.codes[k] = static_cast<std::int8_t>(code);
        sum = static_cast<std::int16_t>(sum + code);
        magnitudes = static_cast<std::int16_t>(magnitudes + (code < 0 ? -code : code));
      }
      of.scale = scale;
      of.start = -128 * sum;
      of.target = row;
      return magnitudes;
    };
    const Index magnitudes = fill(to[row], greatest / 127, coarse);
    if (magnitudes == 0 || magnitudes >= kLeastMeanCode * columns) continue;
    fill(to[count++], 1 / inverse, [&](Index k) KT_LAMBDA { return fine(k) - coarse(k) * (1 << kRemainderBits); });
  }
  to->count = count;
}

}  // namespace
}  // namespace kt::vector
