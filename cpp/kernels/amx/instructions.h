// The tile instructions, in assembly. GCC 12's intrinsics do not declare all the memory that they read, so the
// optimiser deletes the stores that fill a configuration or a tile's source.
#pragma once

#include <cstdint>

#include "base/range.h"

namespace kt::amx {

inline constexpr Index kTileRows = 16;
inline constexpr Index kTileRowBytes = 64;

// All zero while the thread has no tiles.
struct alignas(64) Config {
  std::uint8_t palette;
  std::uint8_t start_row;
  std::uint8_t reserved[14];
  std::uint16_t row_bytes[16];
  std::uint8_t rows[16];
};
static_assert(sizeof(Config) == 64);

KT_INLINE void load_config(const Config& config) { asm volatile("ldtilecfg %0" : : "m"(config)); }
KT_INLINE void store_config(Config& config) { asm volatile("sttilecfg %0" : "=m"(config)); }
KT_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
KT_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

// Strides are in bytes. A streamed load is a hint that the data need not stay in L1.
template <int Tile, bool Streamed = false>
KT_INLINE void load_tile(const void* from, Index stride) {
  if constexpr (Streamed) {
    asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" : : "i"(Tile), "r"(from), "r"(stride) : "memory");
  } else {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(Tile), "r"(from), "r"(stride) : "memory");
  }
}

template <int Tile>
KT_INLINE void store_tile(void* to, Index stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(Tile), "r"(to), "r"(stride) : "memory");
}

// C += A x B, for FP32 C[rows][16], BF16 A[rows][32] and BF16 B[16][16][2].
template <int C, int A, int B>
KT_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
}

// The same for INT32 C[rows][16], INT8 A[rows][64] and INT8 B[16][16][4].
template <int C, int A, int B>
KT_INLINE void multiply_int8_tiles() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
}

}  // namespace kt::amx
