// From a block to its transpose. A block is a 32 x 32 matrix of 2 x 2 squares, each of 64 bits: both the squares and
// the matrix are transposed.
#pragma once

#include "base/pages.h"
#include "kernels/vector/panel.h"

namespace kt::vector {
namespace {

constexpr int middle_swapped(int lane) { return (lane & ~3) | (lane & 1) << 1 | (lane >> 1 & 1); }

template <bool Upper>
constexpr int middle_and_quarters_swapped(int lane) {
  return butterfly<32, 8, Upper>(middle_swapped(lane));
}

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
  return concatenate(read<Squares<N / 2>>(lower), read<Squares<N / 2>>(upper));
}

// Transposes each square.
template <int N>
KT_INLINE Words<N> swap_middle(Squares<N> squares) {
  return bits<Words<N>>(shuffle<middle_swapped>(bits<Shorts<2 * N>>(squares), bits<Shorts<2 * N>>(squares)));
}

// Before the CPUs with BF16 arithmetic, one shuffle of 16-bit lanes from two vectors costs more than two simpler ones.
#ifdef __AVX512BF16__
constexpr bool kShufflesShorts = true;
#else
constexpr bool kShufflesShorts = false;
#endif

// Transposes a vector's worth of squares down by half as many across, and calls `emit(row, pairs)` with each result.
template <int N, class Emit>
KT_INLINE void transpose_patch(const Bf16* from, const Emit& emit) {
  constexpr int kCount = N / 4;
  Squares<N> patch[kCount];
  KT_UNROLL
  for (int i = 0; i < kCount; ++i) patch[i] = read_halves<N>(from + i * kPanelRow, from + (i + kCount) * kPanelRow);
  KT_UNROLL
  for (int i = 0; i + 1 < kCount; i += 2) {
    const auto lower = shuffle<butterfly<N / 2, 1, false>>(patch[i], patch[i + 1]);
    patch[i + 1] = shuffle<butterfly<N / 2, 1, true>>(patch[i], patch[i + 1]);
    patch[i] = lower;
  }
  const auto weights = [&patch](int i) KT_LAMBDA { return bits<Shorts<2 * N>>(patch[i]); };
  KT_UNROLL
  for (int i = 0; i < (kCount > 1 ? 2 : 1); ++i) {
    if constexpr (N < 16) {
      emit(i, swap_middle<N>(patch[i]));
    } else if constexpr (kShufflesShorts) {
      emit(i, bits<Words<N>>(shuffle<middle_and_quarters_swapped<false>>(weights(i), weights(i + 2))));
      emit(i + 2, bits<Words<N>>(shuffle<middle_and_quarters_swapped<true>>(weights(i), weights(i + 2))));
    } else {
      emit(i, swap_middle<N>(shuffle<butterfly<N / 2, 2, false>>(patch[i], patch[i + 2])));
      emit(i + 2, swap_middle<N>(shuffle<butterfly<N / 2, 2, true>>(patch[i], patch[i + 2])));
    }
  }
}

// A band is eight rows of squares, which become one cache line in each row of the transpose.
constexpr Index kBands = 4;
constexpr Index kBandElements = kBlockElements / kBands;
constexpr Index kLineElements = kCacheLine / sizeof(Bf16);

// A tile is four columns of a band's squares.
constexpr Index kTilesInBand = 8;

template <int N, Index ToRow = kPanelRow, class T>
KT_INLINE void transpose_tile(const Bf16* from, T* to) {
  KT_UNROLL
  for (Index column = 0; column < 4; column += N / 4) {
    KT_UNROLL
    for (Index row = 0; row < 8; row += N / 2) {
      T* const corner = to + column * ToRow + 2 * row * kColumnStep<T>;
      transpose_patch<N>(from + row * kPanelRow + 4 * column,
                         [corner](int i, Words<N> pairs) KT_LAMBDA { put<N>(corner + i * ToRow, pairs); });
    }
  }
}

template <int N>
void transpose_piece(const Bf16* corner, Bf16* piece) {
  constexpr Index kPieceRow = 2 * kPiece;
  for (Index band = 0; band < kBands / 2; ++band, corner += kBandElements, piece += kLineElements) {
    _Pragma("GCC unroll 4") for (Index tile = 0; tile < kTilesInBand / 2; ++tile) {
      transpose_tile<N, kPieceRow>(corner + tile * (kPanelRow / kTilesInBand), piece + tile * 4 * kPieceRow);
    }
  }
}

template <class T>
KT_INLINE void to_next_tile(const Bf16*& from, T*& to) {
  from += kPanelRow / kTilesInBand;
  to += 4 * kPanelRow;
  opaque(from, to);
}

template <int N, class Sink>
void transpose_into(const Blocks& blocks, Sink& sink, Prefetcher& prefetcher) {
  using T = typename Sink::Element;
  constexpr Index kLinesInTile = 4;
  for (Index block = 0; block < blocks.count; ++block, sink.next()) {
    // The product that follows takes at least half of the prefetching.
    Pacer<kBands * kTilesInBand * kLinesInTile / 2> pacer(prefetcher);
    for (Index band = 0; band < kBands; ++band) {
      const Bf16* from = blocks.at<Bf16>(block) + band * kBandElements;
      T* to = sink.block() + band * (kPanel / kBands) * kColumnStep<T>;
      for (Index tile = 0; tile < kTilesInBand; ++tile) {
        for (Index line = 0; line < kLinesInTile / 2; ++line) pacer.fetch();
        transpose_tile<N>(from, to);
        to_next_tile(from, to);
      }
    }
  }
}

}  // namespace
}  // namespace kt::vector
