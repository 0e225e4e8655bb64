// The instructions that add products to a tile's sums.
#pragma once

#include "kernels/vector/simd.h"

namespace kt::vector {
namespace {

// Gives each sum a register of its own, from the last one down. Left to choose, GCC 12 moves and spills them in the
// inner loop.
#define KT_IN_REGISTER(instruction, r)                                       \
  case r: {                                                                  \
    register Sum pinned asm(KT_REGISTER #r) = sum;                           \
    asm volatile(instruction " %2, %1, %0" : "+v"(pinned) : "v"(a), "v"(b)); \
    sum = pinned;                                                            \
    return;                                                                  \
  }
#define KT_IN_FOUR(instruction, r0, r1, r2, r3) \
  KT_IN_REGISTER(instruction, r0)               \
  KT_IN_REGISTER(instruction, r1) KT_IN_REGISTER(instruction, r2) KT_IN_REGISTER(instruction, r3)
#ifdef __AVX512F__
#define KT_REGISTER "zmm"
#define KT_VNNI(instruction) KT_PINNED(instruction)
#define KT_PINNED(instruction)              \
  switch (31 - number) {                    \
    KT_IN_FOUR(instruction, 8, 9, 10, 11)   \
    KT_IN_FOUR(instruction, 12, 13, 14, 15) \
    KT_IN_FOUR(instruction, 16, 17, 18, 19) \
    KT_IN_FOUR(instruction, 20, 21, 22, 23) \
    KT_IN_FOUR(instruction, 24, 25, 26, 27) \
    KT_IN_FOUR(instruction, 28, 29, 30, 31) \
    default:                                \
      __builtin_unreachable();              \
  }
constexpr int kNativeLanes = 16;
#else
#define KT_REGISTER "ymm"
#define KT_VNNI(instruction) KT_PINNED("%{vex%} " instruction)  // its 256-bit form has an encoding of its own
#define KT_PINNED(instruction)              \
  switch (15 - number) {                    \
    KT_IN_FOUR(instruction, 4, 5, 6, 7)     \
    KT_IN_FOUR(instruction, 8, 9, 10, 11)   \
    KT_IN_FOUR(instruction, 12, 13, 14, 15) \
    default:                                \
      __builtin_unreachable();              \
  }
constexpr int kNativeLanes = 8;
#endif

// `number` is the sum's place in its tile.
template <class Sum>
KT_INLINE void multiply_add([[maybe_unused]] int number, Sum& sum, Sum a, Sum b) {
#ifdef __FMA__
  if constexpr (kLanesOf<Sum> == kNativeLanes) KT_PINNED("vfmadd231ps")
#endif
  sum += a * b;
}

#ifdef __AVX2__
// The same for pairs of 16-bit integers. A tier with VNNI derives its arithmetic from one of these two.
struct Int16Vnni {
  template <class Sum>
  KT_INLINE static void dot(int number, Sum& sum, Sum a, Sum b) {
    KT_VNNI("vpdpwssd")
  }
};

// The bytes of `a` are unsigned, and those of `b` signed.
struct Int8Vnni {
  static constexpr bool kVnni = true;

  template <class Sum>
  KT_INLINE static void dot(int number, Sum& sum, Sum a, Sum b) {
    KT_VNNI("vpdpbusd")
  }
};

template <class Sum>
KT_INLINE void add_words(int number, Sum& sum, Sum a) {
  const Sum b = sum;
  KT_PINNED("vpaddd")
}

// Without VNNI the products go through a register first.
template <class Sum>
KT_INLINE void multiply_then_add_int16(int number, Sum& sum, Sum a, Sum b) {
  asm volatile("vpmaddwd %2, %1, %0" : "=x"(a) : "x"(a), "x"(b));
  add_words(number, sum, a);
}
#endif

}  // namespace
}  // namespace kt::vector
