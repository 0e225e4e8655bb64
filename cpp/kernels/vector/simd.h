// Vectors of any width, on the compiler's vector extension. The headers of this folder are compiled once for each
// tier, with that tier's flags, and so keep everything in an unnamed namespace and call no library template.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "base/view.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define KT_UNROLL _Pragma("GCC unroll 32")

namespace kt::vector {
namespace {

template <class T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));  // NOLINT(modernize-use-using): GCC drops the attribute
};

template <int N>
using Floats = typename VectorOf<float, N>::Type;
template <int N>
using Words = typename VectorOf<std::uint32_t, N>::Type;
template <int N>
using Shorts = typename VectorOf<std::uint16_t, N>::Type;
template <int N>
using Ints = typename VectorOf<std::int32_t, N>::Type;
template <int N>
using SignedShorts = typename VectorOf<std::int16_t, N>::Type;

template <int N>
using Lanes = std::integral_constant<int, N>;

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(V{}[0]);

template <class To, class From>
KT_INLINE To bits(From from) {
  return __builtin_bit_cast(To, from);
}

template <class V>
KT_INLINE V read(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
KT_INLINE void write(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof(V));
}

// Hides each value's origin from the optimiser, which then keeps it in one register instead of deriving several from
// it.
KT_INLINE void opaque(auto& value, auto&... others) {
  asm volatile("" : "+r"(value));
  (opaque(others), ...);
}

// Subtracting zero changes no value, so this compiles to a plain broadcast.
template <class V, class T>
KT_INLINE V splat(T value) {
  return value - V{};
}

template <auto Source, class V, int... I>
KT_INLINE auto shuffle(V a, V b, std::integer_sequence<int, I...> /*lanes*/) {
  return __builtin_shufflevector(a, b, Source(I)...);
}

// Lane i of the result is lane `Source(i)` of a followed by b.
template <auto Source, class V>
KT_INLINE V shuffle(V a, V b) {
  return shuffle<Source>(a, b, std::make_integer_sequence<int, kLanesOf<V>>());
}

constexpr int in_order(int lane) { return lane; }

template <class V>
KT_INLINE auto concatenate(V lower, V upper) {
  return shuffle<in_order>(lower, upper, std::make_integer_sequence<int, 2 * kLanesOf<V>>());
}

template <int First>
constexpr int every_other(int lane) {
  return 2 * lane + First;
}

// Lanes of two vectors in turns, from the lower or the upper half of each.
template <int Count, bool Upper>
constexpr int zipped(int lane) {
  return lane / 2 + (Upper ? Count / 2 : 0) + (lane & 1) * Count;
}

// GCC splits these two conversions into halves unless it is given the instruction.
template <int N>
KT_INLINE Words<N> widen(Shorts<N> shorts) {
#ifdef __AVX512F__
  if constexpr (N == 16) return bits<Words<N>>(_mm512_maskz_cvtepu16_epi32(0xffff, bits<__m256i>(shorts)));
#endif
#ifdef __AVX2__
  if constexpr (N == 8) return bits<Words<N>>(_mm256_cvtepu16_epi32(bits<__m128i>(shorts)));
#endif
  return __builtin_convertvector(shorts, Words<N>);
}

template <int N>
KT_INLINE Shorts<N> narrow(Words<N> words) {
#ifdef __AVX512F__
  if constexpr (N == 16) return bits<Shorts<N>>(_mm512_maskz_cvtepi32_epi16(0xffff, bits<__m512i>(words)));
#endif
#ifdef __AVX2__
  if constexpr (N == 8) {
    const auto both = bits<__m256i>(words);
    return bits<Shorts<N>>(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
  }
#endif
  return __builtin_convertvector(words, Shorts<N>);
}

// BF16 values in the low halves of words.
template <int N>
KT_INLINE Words<N> round_to_bf16(Floats<N> values) {
  const auto word = bits<Words<N>>(values);
  // NOLINTNEXTLINE(misc-redundant-expression): false for a NaN
  return (values == values ? word + 0x7fff + ((word >> 16) & 1) : word | 0x400000) >> 16;
}

template <int N>
KT_INLINE Floats<N> load(const float* from) {
  return read<Floats<N>>(from);
}

template <int N>
KT_INLINE Floats<N> load(const Bf16* from) {
  return bits<Floats<N>>(widen<N>(read<Shorts<N>>(from)) << 16);
}

template <class V>
KT_INLINE void store(float* to, V values) {
  write(to, values);
}

template <class V>
KT_INLINE void store(Bf16* to, V values) {
  write(to, narrow<kLanesOf<V>>(round_to_bf16<kLanesOf<V>>(values)));
}

// The same, but a denormal may become zero, as it does in the arithmetic that made the values.
template <class T, class V>
KT_INLINE void store_flushing(T* to, V values) {
#ifdef __AVX512BF16__
  if constexpr (std::is_same_v<T, Bf16> && kLanesOf<V> == 16) return write(to, _mm512_cvtneps_pbh(values));
#endif
  store(to, values);
}

template <int N, int Block, bool Upper>
constexpr int butterfly(int lane) {
  return (lane & ~Block) + ((lane & Block) != 0 ? N : 0) + (Upper ? Block : 0);
}

// Transposes a square of `Count` vectors, whose elements are as wide as it takes to have `Count` in a vector.
template <class V, int Count, int Distance = Count / 2>
KT_INLINE void transpose_square(V (&rows)[Count]) {
  if constexpr (Distance > 0) {
    constexpr int kLanes = kLanesOf<V>;
    constexpr int kBlock = Distance * kLanes / Count;
    KT_UNROLL
    for (int i = 0; i < Count; ++i) {
      if ((i & Distance) != 0) continue;
      const V lower = shuffle<butterfly<kLanes, kBlock, false>>(rows[i], rows[i + Distance]);
      rows[i + Distance] = shuffle<butterfly<kLanes, kBlock, true>>(rows[i], rows[i + Distance]);
      rows[i] = lower;
    }
    transpose_square<V, Count, Distance / 2>(rows);
  }
}

template <class V>
KT_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

template <int N>
KT_INLINE Floats<N> magnitude_of(Floats<N> values) {
  return bits<Floats<N>>(bits<Words<N>>(values) & 0x7fffffff);
}

// Combines the lower half of the lanes with the upper, until one is left.
template <class T, int N>
KT_INLINE T fold(typename VectorOf<T, N>::Type values, const auto& combine) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    using Half = typename VectorOf<T, N / 2>::Type;
    return fold<T, N / 2>(combine(read<Half>(&values), read<Half>(reinterpret_cast<T*>(&values) + N / 2)), combine);
  }
}

template <int N, class T = float>
KT_INLINE T sum_lanes(typename VectorOf<T, N>::Type values) {
  return fold<T, N>(values, [](auto a, auto b) KT_LAMBDA { return a + b; });
}

template <int N, class T = float>
KT_INLINE T greatest_lane(typename VectorOf<T, N>::Type values) {
  return fold<T, N>(values, [](auto a, auto b) KT_LAMBDA { return larger(a, b); });
}

// Remainders take narrower vectors, then single lanes, so no kernel needs a mask or reads past its input.
template <int N>
constexpr int kNarrower = N > 4 ? N / 2 : 1;

// Calls `body(Lanes<n>, i)` on vectors that cover `range`.
template <int N, class Body>
KT_INLINE void cover(Range range, const Body& body) {
  for (; range.size() >= N; range.begin += N) body(Lanes<N>(), range.begin);
  if constexpr (N > 1) cover<kNarrower<N>>(range, body);
}

// Calls `body(Lanes<n>, row, column)` on squares that cover the rectangle.
template <int N, class Body>
void cover_squares(Range rows, Range columns, const Body& body) {
  const Index row_end = rows.end - rows.size() % N;
  const Index column_end = columns.end - columns.size() % N;
  for (Index row = rows.begin; row < row_end; row += N) {
    for (Index column = columns.begin; column < column_end; column += N) body(Lanes<N>(), row, column);
  }
  if constexpr (N > 1) {
    if (column_end < columns.end) cover_squares<kNarrower<N>>({rows.begin, row_end}, {column_end, columns.end}, body);
    if (row_end < rows.end) cover_squares<kNarrower<N>>({row_end, rows.end}, columns, body);
  }
}

// Calls `body(Lanes<value>)`, if the value lies within the bounds.
template <int Least, int Most, class Body>
KT_INLINE void with_constant(Index value, const Body& body) {
  if (value == Most) {
    body(Lanes<Most>());
  } else if constexpr (Most > Least) {
    with_constant<Least, Most - 1>(value, body);
  }
}

// Calls `body` with a value of the element type.
template <class Body>
KT_INLINE auto with_type(DType type, const Body& body) {
  return type == DType::kBf16 ? body(Bf16{}) : body(float{});
}

}  // namespace
}  // namespace kt::vector
