// Rows of A as the 16-bit codes that int16.h describes.
#pragma once

#include "kernels/vector/decode.h"
#include "kernels/vector/multiply.h"

namespace kt::vector {
namespace {

constexpr float kLargestWeightCode = 4095;
constexpr float kLargestRowCode = 32767 - kLargestWeightCode;  // the two may be added
constexpr float kRowCodeSum = 524000;                          // with rounding, still below 2^31 / 4096

// With a lower median, a row's outliers make sums so large that an activation's kink sees even their small relative
// error.
constexpr float kLeastMedianCode = 16;  // of the values that are not zero

// Within these, no scale, scaled sum or square of one overflows or becomes denormal.
constexpr float kLeastMagnitude = 0x1p-48F;
constexpr float kGreatestMagnitude = 0x1p36F;

// Adding this leaves the nearest integer in a float's low bits.
constexpr float kIntegerRounder = 12582912;

template <class Tier>
constexpr bool kWinograd = requires { Tier::takes_sums(0); };

// The fused operation is spelled out, or a compiler might fuse it for one type of row only.
template <int N>
KT_INLINE Floats<N> with_rounder(Floats<N> values, Floats<N> inverse) {
  const auto rounder = splat<Floats<N>>(kIntegerRounder);
#ifdef __AVX512F__
  if constexpr (N == 16) return _mm512_fmadd_ps(values, inverse, rounder);
#endif
#ifdef __FMA__
  if constexpr (N == 8) return _mm256_fmadd_ps(values, inverse, rounder);
#endif
  return values * inverse + rounder;
}

// From 2N floats that are integers plus kIntegerRounder: lane i has those of `low` and `high`.
template <int N>
KT_INLINE Words<N> pair_codes(Floats<N> low, Floats<N> high) {
#ifdef __AVX512BW__
  if constexpr (N == 16) {
    const auto order = bits<__m512i>(repeat<N>(Words<4>{0, 4, 8, 12} * 0x01010000 + 0x01000000));
    return bits<Words<N>>(_mm512_mask_shuffle_epi8(bits<__m512i>(low), 0xcccccccccccccccc, bits<__m512i>(high), order));
  }
#endif
  return bits<Words<N>>(
      shuffle<odd_from_second<N>>(bits<Shorts<2 * N>>(low), bits<Shorts<2 * N>>(bits<Words<N>>(high) << 16)));
}

// The codes of 2N neighbours.
template <int N>
KT_INLINE Words<N> load_codes(const Bf16* from, Floats<N> inverse) {
  const auto [even, odd] = split<N>(read<Words<N>>(from));
  return pair_codes<N>(with_rounder<N>(even, inverse), with_rounder<N>(odd, inverse));
}

template <int N>
KT_INLINE Words<N> load_codes(const float* from, Floats<N> inverse) {
  return bits<Words<N>>(shuffle<every_other<0>>(bits<Shorts<2 * N>>(with_rounder<N>(load<N>(from), inverse)),
                                                bits<Shorts<2 * N>>(with_rounder<N>(load<N>(from + N), inverse))));
}

// Whether most of the values that are not zero are below `least`.
template <int N, class T>
bool are_mostly_below(float least, const T* from, Index depth) {
  Ints<N> balance{};
  for (Index k = 0; k < depth; k += N) {
    const Floats<N> magnitude = magnitude_of<N>(load<N>(from + k));
    balance += 2 * (magnitude >= least) - (magnitude > 0);
  }
  return sum_lanes<N, std::int32_t>(balance) > 0;
}

// Of the magnitudes of some values.
struct RowSizes {
  float sum;
  float squares;
  float greatest;
};

template <int N, class T>
KT_INLINE RowSizes measure_row(const T* from, Index depth) {
  Floats<N> sums[2] = {};
  Floats<N> squares[2] = {};
  Floats<N> greatest[2] = {};
  for (Index k = 0; k < depth; k += 2 * N) {
    KT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Floats<N> magnitude = magnitude_of<N>(load<N>(from + k + Index{i} * N));
      sums[i] += magnitude;
      squares[i] += magnitude * magnitude;
      greatest[i] = greatest[i] > magnitude ? greatest[i] : magnitude;
    }
  }
  return {sum_lanes<N>(sums[0] + sums[1]), sum_lanes<N>(squares[0] + squares[1]),
          greatest_lane<N>(larger(greatest[0], greatest[1]))};
}

template <class Tier, class T>
KT_INLINE void pack_int16_row(const T* from, Index depth, const RowSizes& sizes, Int16Row& to) {
  constexpr int N = Tier::kLanes;
  using Quads = typename VectorOf<std::uint64_t, N / 2>::Type;
  if (!(sizes.sum >= kLeastMagnitude && sizes.sum <= kGreatestMagnitude)) {
    to = {.codes = {}, .scale = 0, .variance = sizes.sum == 0 ? 0 : __builtin_inff(), .start = 0};
    return;
  }
  const float scale = larger(sizes.sum / kRowCodeSum, sizes.greatest / kLargestRowCode);
  const float inverse = 1 / scale;
  Words<N> crossed{};
  SignedShorts<2 * N> large{};
  for (Index k = 0; k < depth; k += 2 * N) {
    const Words<N> codes = load_codes<N>(from + k, splat<Floats<N>>(inverse));
    write(to.codes + k, codes);
    const auto each = bits<SignedShorts<2 * N>>(codes);
    large -= (each < 0 ? -each : each) > static_cast<std::int16_t>(kLeastMedianCode);
    if constexpr (kWinograd<Tier>)
      crossed = Tier::plus_products(crossed, codes, bits<Words<N>>(bits<Quads>(codes) >> 32));
  }
  const std::uint32_t counts = sum_lanes<N, std::uint32_t>(bits<Words<N>>(large));
  const bool is_coarse =
      2 * ((counts >> 16) + (counts & 0xffff)) < depth && are_mostly_below<N>(kLeastMedianCode * scale, from, depth);
  const float weights = static_cast<float>(depth) * (kLargestWeightCode * kLargestWeightCode / 4);
  to.scale = scale;
  to.variance = is_coarse ? __builtin_inff() : sizes.squares * inverse * inverse + weights;
  to.start = -sum_lanes<N, std::uint32_t>(crossed);
}

// Several rows are measured before any is converted, since each step waits long for the one before.
template <class Tier>
void pack_int16(Rows a, Index rows, Index depth, Int16Row* to) {
  constexpr Index kRowsAtOnce = 4;
  with_type(a.type, [&]<class T>(T) KT_LAMBDA {
    for (Index first = 0; first < rows; first += kRowsAtOnce) {
      const Index count = lesser(kRowsAtOnce, rows - first);
      for (Index k = 0; k < depth; k += kInt16Depth) {
        const Index step = lesser(kInt16Depth, depth - k);
        const bool ends = k + step == depth;
        RowSizes sizes[kRowsAtOnce];
        for (Index i = 0; i < count; ++i) {
          const T* ahead = ends ? a.row<T>(lesser(first + kRowsAtOnce + i, rows - 1)) : a.row<T>(first + i) + k + step;
          for (Index j = 0; j < step; j += kCacheLine / Index{sizeof(T)}) prefetch_to_l1(ahead + j);
          sizes[i] = measure_row<Tier::kLanes>(a.row<T>(first + i) + k, step);
        }
        for (Index i = 0; i < count; ++i)
          pack_int16_row<Tier>(a.row<T>(first + i) + k, step, sizes[i], to[k / kInt16Depth * rows + first + i]);
      }
    }
  });
}

}  // namespace
}  // namespace kt::vector
