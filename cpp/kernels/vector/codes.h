// One decoder for each code. It takes a vector of words, a lane for each row of a block, and gives the codes' values
// two steps of the depth at a time:
//
//   kPairs       pairs of codes in a word
//   kUnit        what a value must be multiplied by, besides its scale
//   kExact       whether a value times its scale is a BF16 number already
//   of           the decoder of a vector
//   transposed   the decoder of `read_quads`, four rows of the block's transpose: a lane for each of N steps, and two
//   pairs
#pragma once

#include "kernels/table.h"
#include "kernels/vector/panel.h"
#include "kernels/vector/shorts.h"

namespace kt::vector {
namespace {

constexpr int in_first_four(int lane) { return lane % 4; }

// The same 16 bytes throughout.
template <int N, class V>
KT_INLINE Bytes<N> repeat(V sixteen) {
  const auto words = bits<Words<4>>(sixteen);
  return bits<Bytes<N>>(shuffle<in_first_four>(words, words, std::make_integer_sequence<int, N>()));
}

template <int N>
KT_INLINE Floats<N> to_floats(Words<N> words) {
  return __builtin_convertvector(bits<Ints<N>>(words), Floats<N>);
}

// The signed bytes at these places of each 16, times 2^24.
template <int N>
KT_INLINE Floats<N> pick(Bytes<N> bytes, Words<4> places) {
  return to_floats<N>(bits<Words<N>>(lookup<N>(bytes, repeat<N>(places << 24 | 0x808080))));
}

// Signed byte `byte` of each word, times 2^24.
template <int N>
KT_INLINE Floats<N> signed_byte(Words<N> words, int byte) {
  if (byte == 0) return to_floats<N>(words << 24);
  if (byte == 3) return to_floats<N>(words & 0xff000000);
  if constexpr (kHasLookup<N>) {
    return pick<N>(bits<Bytes<N>>(words), Words<4>{0, 4, 8, 12} + byte);
  } else {
    return to_floats<N>(words >> 8 * byte << 24);
  }
}

// The same for a value that is not a constant. GCC would go through the stack, or follow a load with a shuffle.
template <int N>
KT_INLINE Words<N> broadcast(Words<4> words) {
#ifdef __AVX512F__
  if constexpr (N == 16) return bits<Words<N>>(_mm512_maskz_broadcast_i32x4(0xffff, bits<__m128i>(words)));
#endif
#ifdef __AVX2__
  if constexpr (N == 8) return bits<Words<N>>(_mm256_broadcastsi128_si256(bits<__m128i>(words)));
#endif
  return bits<Words<N>>(repeat<N>(words));
}

// A quad is 16 bytes with four steps of four rows.
template <int N>
KT_INLINE Words<N> repeat_quad(const std::uint32_t* words) {
  return broadcast<N>(read<Words<4>>(words));
}

// A quad for every four lanes, from successive lines of a block. With `Twice`, each line gives its quad two times, and
// the second line may be any other.
template <int N, bool Twice>
KT_INLINE Words<N> read_quads(const std::uint32_t* words, Index line = kPanel) {
#ifdef __AVX512F__
  // Quads that join as they are loaded leave the shuffle unit free.
  if constexpr (N == 16) {
    auto quads = bits<__m512i>(repeat_quad<N>(words));
    KT_UNROLL
    for (int i = 1; i < (Twice ? 2 : 4); ++i) {
      quads = _mm512_mask_broadcast_i32x4(quads, Twice ? 0xff00 : 0xf << 4 * i, read<__m128i>(words + i * line));
    }
    return bits<Words<N>>(quads);
  }
#endif
  if constexpr (N == 16) {
    const Words<8> upper = read_quads<8, Twice>(words + (Twice ? 1 : 2) * line);
    return concatenate(read_quads<8, Twice>(words), upper);
  } else if constexpr (Twice) {
    return repeat_quad<N>(words);
  } else {
    return concatenate(read<Words<4>>(words), read<Words<4>>(words + kPanel));
  }
}

// Quads of signed bytes, read with a lane for each step.
template <int N>
struct TransposedBytes {
  Bytes<N> quads;

  KT_INLINE Pair<N> pair(int i) const {
    return {pick<N>(quads, Words<4>{0, 1, 2, 3} + 8 * i), pick<N>(quads, Words<4>{4, 5, 6, 7} + 8 * i)};
  }
};

template <int N>
struct Int8Decoder {
  static constexpr int kPairs = 2;
  static constexpr float kUnit = 0x1p-24F;
  static constexpr bool kExact = false;

  Words<N> words;

  KT_INLINE static Int8Decoder of(Words<N> words, const std::uint32_t* /*zero_points*/) { return {words}; }
  KT_INLINE static TransposedBytes<N> transposed(Words<N> quads, Words<N> /*zero_points*/) {
    return {bits<Bytes<N>>(quads)};
  }
  KT_INLINE Pair<N> pair(int i) const { return {signed_byte<N>(words, 2 * i), signed_byte<N>(words, 2 * i + 1)}; }
};

// A word of 4-bit codes becomes two words of signed bytes.
template <int N>
struct Nibbles {
  static constexpr int kPairs = 4;

  Int8Decoder<N> lower;
  Int8Decoder<N> upper;

  KT_INLINE static Bytes<N> low_nibbles(Words<N> words) { return bits<Bytes<N>>(words & 0x0f0f0f0f); }

  KT_INLINE static Bytes<N> spread(Words<N> quads) {
    static constexpr std::uint32_t kShifts[16] = {0, 0, 0, 0, 4, 4, 4, 4, 0, 0, 0, 0, 4, 4, 4, 4};
    return low_nibbles(quads >> read<Words<N>>(kShifts));
  }

  template <class ToSigned>
  KT_INLINE static Nibbles of(Words<N> words, const ToSigned& to_signed) {
    return {{bits<Words<N>>(to_signed(low_nibbles(words)))}, {bits<Words<N>>(to_signed(low_nibbles(words >> 4)))}};
  }

  KT_INLINE Pair<N> pair(int i) const { return i < 2 ? lower.pair(i) : upper.pair(i - 2); }
};

template <int N>
struct Int4Decoder : Nibbles<N> {
  static constexpr float kUnit = 0x1p-24F;
  static constexpr bool kExact = false;

  // A row's zero point fills the four bytes of its word.
  KT_INLINE static Int4Decoder of(Words<N> words, const std::uint32_t* zero_points) {
    const auto zero = read<Bytes<N>>(zero_points);
    return {Nibbles<N>::of(words, [=](Bytes<N> codes) KT_LAMBDA { return codes - zero; })};
  }

  KT_INLINE static TransposedBytes<N> transposed(Words<N> quads, Words<N> zero_points) {
    return {Nibbles<N>::spread(quads) - bits<Bytes<N>>(zero_points)};
  }
};

// Doubled, the values are integers.
constexpr std::int8_t kDoubledFp4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

template <int N>
struct Fp4Decoder : Nibbles<N> {
  static constexpr float kUnit = 0x1p-25F;
  static constexpr bool kExact = true;

  KT_INLINE static Bytes<N> doubled(Bytes<N> codes) {
    if constexpr (kHasLookup<N>) {
      return lookup<N>(repeat<N>(read<Words<4>>(kDoubledFp4)), codes);
    } else {
      Bytes<N> value = codes & 7;
      value = value > 4 ? value + value - 4 : value;
      value = value == 10 ? value + 2 : value;
      return codes > 7 ? -value : value;
    }
  }

  KT_INLINE static Fp4Decoder of(Words<N> words, const std::uint32_t* /*zero_points*/) {
    return {Nibbles<N>::of(words, [](Bytes<N> codes) KT_LAMBDA { return doubled(codes); })};
  }

  KT_INLINE static TransposedBytes<N> transposed(Words<N> quads, Words<N> /*zero_points*/) {
    return {doubled(Nibbles<N>::spread(quads))};
  }
};

// Interleaves the lower or the upper halves of each 16 bytes of two vectors.
template <int N, bool Upper>
constexpr int interleaved_bytes(int lane) {
  return (lane & ~15) + (lane & 15) / 2 + (Upper ? 8 : 0) + (lane & 1) * 4 * N;
}

template <int N>
KT_INLINE Words<N> interleave(Bytes<N> low, Bytes<N> high, int half) {
  return bits<Words<N>>(half == 0 ? shuffle<interleaved_bytes<N, false>>(low, high)
                                  : shuffle<interleaved_bytes<N, true>>(low, high));
}

// Sixteen 16-bit integers, for a nibble to choose from.
template <int N>
struct ShortTable {
  Bytes<N> low;
  Bytes<N> high;

  KT_INLINE static ShortTable of(Words<8> first_eight, Words<8> last_eight) {
    const auto first = bits<Bytes<4>>(narrow<8>(first_eight));
    const auto last = bits<Bytes<4>>(narrow<8>(last_eight));
    const auto table = [](Bytes<4> bytes) KT_LAMBDA { return bits<Bytes<N>>(broadcast<N>(bits<Words<4>>(bytes))); };
    return {table(shuffle<every_other<0>>(first, last)), table(shuffle<every_other<1>>(first, last))};
  }

  KT_INLINE Words<N> pairs(Bytes<N> nibbles, int i) const {
    return interleave<N>(lookup<N>(low, nibbles), lookup<N>(high, nibbles), i);
  }
};

// FP8 times one scale, straight to BF16. How a product rounds depends on the code's mantissa alone, so there are only
// sixteen cases: eight subnormal codes, and eight mantissas to which the exponent and the sign are added as integers.
template <int N>
struct Fp8Table {
  ShortTable<N> cases;

  // `scale` is at least kLeastScale.
  KT_INLINE static Fp8Table of(float scale) {
    const Floats<8> subnormal = Floats<8>{0, 1, 2, 3, 4, 5, 6, 7} * 0x1p-9F * scale;
    const Floats<8> mantissas = Floats<8>{8, 9, 10, 11, 12, 13, 14, 15} * 0x1p-10F * scale;
    return {ShortTable<N>::of(round_to_bf16<8>(subnormal), round_to_bf16<8>(mantissas))};
  }

  // Pair `i` of each word, as two BF16 values.
  KT_INLINE Words<N> pairs(Bytes<N> codes, int i) const {
    const Bytes<N> magnitude = codes & 0x7f;
    const Bytes<N> normal = (codes & 7) | 8;
    const Bytes<N> index = magnitude < normal ? magnitude : normal;
    const auto looked_up = bits<Shorts<2 * N>>(cases.pairs(index, i));
    const auto shifted = bits<Shorts<2 * N>>(bits<SignedShorts<2 * N>>(interleave<N>(codes, codes, i)) >> 4);
    return bits<Words<N>>(looked_up + (shifted & 0x8780));
  }
};

// Subnormal codes never become subnormal floats, which some CPUs multiply a hundred times more slowly.
template <int N>
struct Fp8Decoder {
  static constexpr int kPairs = 2;
  static constexpr float kUnit = 1;
  static constexpr bool kExact = false;

  Bytes<N> codes;

  KT_INLINE static Fp8Decoder of(Words<N> words, const std::uint32_t* /*zero_points*/) {
    return {bits<Bytes<N>>(words)};
  }

  KT_INLINE static Fp8Decoder transposed(Words<N> quads, Words<N> /*zero_points*/) {
    const Bytes<4> order{0, 2, 1, 3, 8, 10, 9, 11, 4, 6, 5, 7, 12, 14, 13, 15};
    return {lookup<N>(bits<Bytes<N>>(quads), repeat<N>(order))};
  }

  KT_INLINE Pair<N> pair(int i) const {
    if constexpr (kHasLookup<N>) {
      // Each nibble gives a byte of the BF16 value. Only the eight subnormal codes reach the corrections.
      const auto find = [](Words<4> table, Bytes<N> index) KT_LAMBDA { return lookup<N>(repeat<N>(table), index); };
      const Bytes<N> magnitude = codes & 0x7f;
      const Bytes<N> subnormal = magnitude + 0x78;
      const Bytes<N> low = find(Words<4>{0x30201000, 0x70605040, 0xb0a09080, 0xf0e0d0c0}, magnitude) ^
                           find(Words<4>{0, 0, 0xf0a01000, 0x10207040}, subnormal);
      const Bytes<N> high = find(Words<4>{0x3f3e3d3c, 0x43424140, 0xbfbebdbc, 0xc3c2c1c0},
                                 Nibbles<N>::low_nibbles(bits<Words<N>>(codes) >> 4)) ^
                            find(Words<4>{0, 0, 0x0707073c, 0}, subnormal);
      return split<N>(interleave<N>(low, high, i));
    } else {
      const Words<N> both = interleave<N>(codes, codes, i);
      return {top_byte(both << 16), top_byte(both)};
    }
  }

  KT_INLINE static Floats<N> top_byte(Words<N> words) {
    const Words<N> magnitude = words >> 24 & 0x7f;
    const auto subnormal = bits<Words<N>>(to_floats<N>(magnitude) * 0x1p-9F);
    const Words<N> value = bits<Ints<N>>(magnitude) < 8 ? subnormal : (magnitude << 20) + (120 << 23);
    return bits<Floats<N>>(value | (words & 0x80000000));
  }
};

// Calls `body` with a null pointer to the code's decoder.
template <int N, class Body>
KT_INLINE void with_decoder(Code code, const Body& body) {
  if (code == Code::kFp8) body(static_cast<Fp8Decoder<N>*>(nullptr));
  if (code == Code::kInt8) body(static_cast<Int8Decoder<N>*>(nullptr));
  if (code == Code::kInt4) body(static_cast<Int4Decoder<N>*>(nullptr));
  if (code == Code::kFp4) body(static_cast<Fp4Decoder<N>*>(nullptr));
}

}  // namespace
}  // namespace kt::vector
