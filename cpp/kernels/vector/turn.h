// From a block to its transpose. A block is a 32 x 32 matrix of 2 x 2 squares, each of 64 bits: both the squares and
// the matrix are transposed.
#pragma once

#include "base/pages.h"
#include "kernels/table.h"
#include "kernels/vector/simd.h"

namespace kt::vector {
namespace {

// The elements in one row of squares.
constexpr Index kPanelRow = 2 * kPanel;

struct SwapMiddle {
  static constexpr int of(int lane) { return (lane & ~3) | (lane & 1) << 1 | (lane >> 1 & 1); }
};

template <bool Upper>
struct SwapMiddleAndQuarters {
  static constexpr int of(int lane) { return Butterfly<32, 8, Upper>::of(SwapMiddle::of(lane)); }
};

struct InOrder {
  static constexpr int of(int lane) { return lane; }
};

template <int N>
using Squares = typename VectorOf<std::uint64_t, N / 2>::Type;

// Joining halves as they are loaded saves a round of shuffles. GCC needs telling.
template <int N>
KT_INLINE Squares<N> read_halves(const Bf16* lower, const Bf16* upper) {
#ifdef __AVX512F__
  if constexpr (N == 16) {
    using Half = const Bf16[N];
    Squares<N> both;
    asm("vmovdqu64 %1, %t0\n vinserti64x4 $1, %2, %0, %0"
        : "=&v"(both)
        : "m"(*reinterpret_cast<Half*>(lower)), "m"(*reinterpret_cast<Half*>(upper)));
    return both;
  }
#endif
#ifdef __AVX2__
  if constexpr (N == 8) {
    return bits<Squares<N>>(
        _mm256_inserti128_si256(_mm256_castsi128_si256(read<__m128i>(lower)), read<__m128i>(upper), 1));
  }
#endif
  return shuffle<InOrder>(read<Squares<N / 2>>(lower), read<Squares<N / 2>>(upper),
                          std::make_integer_sequence<int, N / 2>());
}

// Turns a vector's worth of squares down by half as many across.
template <int N>
KT_INLINE void turn_patch(const Bf16* from, Bf16* to) {
  constexpr int kCount = N / 4;
  Squares<N> patch[kCount];
  KT_UNROLL
  for (int i = 0; i < kCount; ++i) patch[i] = read_halves<N>(from + i * kPanelRow, from + (i + kCount) * kPanelRow);
  KT_UNROLL
  for (int i = 0; i + 1 < kCount; i += 2) {
    const auto lower = shuffle<Butterfly<N / 2, 1, false>>(patch[i], patch[i + 1]);
    patch[i + 1] = shuffle<Butterfly<N / 2, 1, true>>(patch[i], patch[i + 1]);
    patch[i] = lower;
  }
  const auto weights = [&patch](int i) KT_LAMBDA { return bits<Halves<2 * N>>(patch[i]); };
  KT_UNROLL
  for (int i = 0; i < (kCount > 1 ? 2 : 1); ++i, to += kPanelRow) {
    if constexpr (N == 16) {
      write(to, shuffle<SwapMiddleAndQuarters<false>>(weights(i), weights(i + 2)));
      write(to + 2 * kPanelRow, shuffle<SwapMiddleAndQuarters<true>>(weights(i), weights(i + 2)));
    } else {
      write(to, shuffle<SwapMiddle>(weights(i), weights(i)));
    }
  }
}

// A band is eight rows of squares, which become one cache line in each row of the transpose.
constexpr Index kBands = 4;
constexpr Index kBandElements = kBlockElements / kBands;
constexpr Index kLineElements = kCacheLine / sizeof(Bf16);

// A piece is four columns of a band's squares.
constexpr Index kPiecesInBand = 8;

template <int N>
KT_INLINE void turn_piece(const Bf16* from, Bf16* to) {
  KT_UNROLL
  for (Index column = 0; column < 4; column += N / 4) {
    KT_UNROLL
    for (Index row = 0; row < 8; row += N / 2) {
      turn_patch<N>(from + row * kPanelRow + 4 * column, to + column * kPanelRow + 4 * row);
    }
  }
}

KT_INLINE void to_next_piece(const Bf16*& from, Bf16*& to) {
  from += kPanelRow / kPiecesInBand;
  to += 4 * kPanelRow;
  opaque(from);
  opaque(to);
}

template <int N>
void turn(const Blocks& blocks, Bf16* panel, Prefetcher& prefetcher) {
  constexpr Index kLinesInPiece = 4;
  for (Index block = 0; block < blocks.count; ++block, panel += kBlockElements) {
    // The product that follows takes at least half of the prefetching.
    Pacer<kBands * kPiecesInBand * kLinesInPiece / 2> pacer(prefetcher);
    for (Index band = 0; band < kBands; ++band) {
      const Bf16* from = reinterpret_cast<const Bf16*>(blocks.first + block * blocks.stride) + band * kBandElements;
      Bf16* to = panel + band * kLineElements;
      for (Index piece = 0; piece < kPiecesInBand; ++piece) {
        for (Index line = 0; line < kLinesInPiece / 2; ++line) pacer.fetch();
        turn_piece<N>(from, to);
        to_next_piece(from, to);
      }
    }
  }
}

}  // namespace
}  // namespace kt::vector
