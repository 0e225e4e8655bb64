// From quantised weights to 16-bit codes, a quad at a time: four steps of the depth, for a vector of columns. All but
// the last converter round the weights to BF16 on the way, as in a panel. A converter has:
//
//   Scales         what a quad needs of its group
//   words_before   the place of an input in a block
//   bound          at least the magnitude of any weight in N rows of a group
//   prepare        the Scales of N rows, whose weights are to be multiplied by `inverse`
//   of_quad        if transposed, those of four rows, from what was prepared for a block's 64
//   load_quad      a quad's Values
//   weigh          those times their scales
//   finish         one of the quad's two vectors of codes. It uses only what a column's Scales have in common
#pragma once

#include "kernels/vector/int16.h"

namespace kt::vector {
namespace {

// A group has a multiple of this many inputs.
constexpr Index kPartInputs = kInt16GroupMultiple;

// Where a quad lies. Upright, `row` is the first of N rows and `input` of four inputs; transposed, the other way round.
struct QuadPlace {
  const std::uint32_t* words;  // of the part's first input, from which `input` counts
  Index part;                  // in its block
  const Group* group;
  Index row;
  Index input;
};

// Keeps the compiler from moving a computation down to its use.
template <class V>
KT_INLINE V here(V value) {
  if constexpr (kLanesOf<V> == kNativeLanes) asm volatile("" : "+v"(value));
  return value;
}

// 16 bytes hold four inputs of each of four rows. This is their order in the two vectors of a quad.
template <bool Transposed>
KT_INLINE Bytes<4> pair_order() {
  if constexpr (Transposed) return Bytes<4>{0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15};
  return Bytes<4>{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
}

template <int N>
KT_INLINE Words<N> in_both_halves(Words<N> words) {
  return bits<Words<N>>(lookup<N>(bits<Bytes<N>>(words), repeat<N>(Words<4>{0, 4, 8, 12} * 0x01010101 + 0x01000100)));
}

// A 16-bit integer for each of N rows, as a quad takes them.
template <int N, bool Transposed>
KT_INLINE Words<N> to_shorts(Words<N> words) {
  return Transposed ? pack_words<N>(words, words) : in_both_halves<N>(words);
}

// Of those, if transposed, a pair from the four rows that begin with `row`.
template <int N>
KT_INLINE Words<N> pair_of_rows(const Words<N>& shorts, int row, int pair) {
  return splat<Words<N>>(read<std::uint32_t>(reinterpret_cast<const std::uint32_t*>(&shorts) + row + pair));
}

template <int N>
KT_INLINE Floats<N> power_of_two_in(Floats<N> values) {
  return bits<Floats<N>>(bits<Words<N>>(values) & 0xff800000);
}

// Each of the lower or the upper two of every four lanes, twice.
template <bool Upper>
constexpr int twice_each(int lane) {
  return (lane & ~3) + (Upper ? 2 : 0) + lane % 4 / 2;
}

// INT8 and INT4, through floats. A power of two brings the weights to 15 bits, which keeps their rounding; the rest of
// `inverse` is an integer product. `ShortScale` says that the scales have BF16's precision.
template <int N, class Decoder, bool Transposed, bool ShortScale>
struct FloatConverter {
  static constexpr float kUnit = Decoder::kUnit;
  static constexpr bool kRoundsProduct = ShortScale && kRoundsByMultiplying<N>;

  // For each half of a vector, or if transposed for each vector. With kRoundsProduct the two are the rounding's
  // factors.
  struct Scales {
    Floats<N> first[2];
    Floats<N> second[2];
    Words<N> fraction;
  };

  float radius;  // of the decoder's values

  KT_INLINE explicit FloatConverter(const CodedBlocks& coded)
      : radius((coded.code == Code::kInt8   ? 128.0F
                : coded.records.zero_points ? 15.0F
                                            : 8.0F) /
               kUnit) {}

  KT_INLINE static Index words_before(Index input) { return input / (2 * Decoder::kPairs) * kPanel; }

  KT_INLINE Floats<N> bound(const Group& group, Index row) const {
    return magnitude_of<N>(load<N>(group.scales + row)) * radius;
  }

  KT_INLINE static void prepare(const Group& group, Index row, Floats<N> inverse, Scales& to) {
    const Floats<N> power = power_of_two_in<N>(8 * inverse);
    const Floats<N> scale = load<N>(group.scales + row) * power;
    const Floats<N> first = kRoundsProduct ? scale * kRounding[0] : scale;
    to.fraction = in_both_halves<N>(((bits<Words<N>>(inverse) & 0x7fffff) + 0x800400) >> 11);
    const auto spread = [](Floats<N> values, Floats<N>(&both)[2]) KT_LAMBDA {
      both[0] = Transposed ? values : shuffle<twice_each<false>>(values, values);
      if constexpr (!Transposed) both[1] = shuffle<twice_each<true>>(values, values);
    };
    spread(first, to.first);
    spread(scale * kRounding[1], to.second);
  }

  KT_INLINE static Scales of_quad(const Scales* all, int vector, int row) {
    const auto two = [row](const Floats<N>& values, int pair) KT_LAMBDA {
      const auto both = read<std::uint64_t>(reinterpret_cast<const float*>(&values) + row + 2 * pair);
      return bits<Floats<N>>(splat<Squares<N>>(both));
    };
    const Scales& of = all[vector];
    return {{two(of.first[0], 0), two(of.first[0], 1)}, {two(of.second[0], 0), two(of.second[0], 1)}, all->fraction};
  }

  // Each half of the first vector, then of the second.
  using Values = Floats<N>[4];

  KT_INLINE static void load_quad(const QuadPlace& at, const Scales& /*scales*/, Values& values) {
    const Bytes<N> bytes = bytes_at(at);
    KT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto places =
          Transposed ? Words<4>{0, 4, 1, 5} + (i / 2 * 8 + i % 2 * 2) : Words<4>{0, 1, 4, 5} + (i / 2 * 2 + i % 2 * 8);
      values[i] = here(pick<N>(bytes, places));
    }
  }

  KT_INLINE static void weigh(const Values& values, const Scales& scales, Values& to) {
    KT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int own = Transposed ? i / 2 : i % 2;
      to[i] = here(weights(values[i], scales.first[own], scales.second[own]));
    }
  }

  KT_INLINE static Words<N> finish(const Values& weights, const Scales& scales, int i) {
    return here(multiply_fractions<N>(pack_words<N>(to_words<N>(weights[2 * i]), to_words<N>(weights[2 * i + 1])),
                                      scales.fraction));
  }

 private:
  KT_INLINE static Floats<N> weights(Floats<N> values, Floats<N> first, Floats<N> second) {
    if constexpr (kRoundsProduct) {
      return rounded_product<N>(values, Scale<N>{first, {first, second}});
    } else {
      return rounded<N>(values * first);
    }
  }

  KT_INLINE static Bytes<N> bytes_at(const QuadPlace& at) {
    const std::uint32_t* const words = at.words + at.row + words_before(at.input);
    const std::uint32_t* const zero_points = at.group->zero_points + at.row;
    if constexpr (Transposed) {
      return Decoder::transposed(read_quads<N, Decoder::kPairs == 4>(words), repeat_quad<N>(zero_points)).quads;
    } else if constexpr (Decoder::kPairs == 2) {
      return read<Bytes<N>>(words);
    } else {
      const auto both = Decoder::of(read<Words<N>>(words), zero_points);
      return bits<Bytes<N>>((at.input / 4 % 2 == 0 ? both.lower : both.upper).words);
    }
  }
};

// FP4, and INT4 whose scales have BF16's precision and no zero points, in integers alone. A weight is its code times
// the scale's eight bits, plus what rounding adds to that, times a power of two. Only the products by 3, 5, 6 and 7 are
// inexact, so each row has a table of four corrections.
template <int N, bool Fp4, bool Transposed>
struct NibbleConverter {
  static constexpr float kUnit = 1;

  struct Scales {
    Words<N> mantissas[2];  // in 16 bits, beside a one for the correction; if transposed, for each vector
    Words<N> powers[2];
    Bytes<N> corrections;  // for every four rows: those for 3, then for 5, 6 and 7
  };

  KT_INLINE explicit NibbleConverter(const CodedBlocks& /*coded*/) {}

  KT_INLINE static Index words_before(Index input) { return input / kLineInputs * kPanel; }

  KT_INLINE static Floats<N> bound(const Group& group, Index row) {
    return magnitude_of<N>(load<N>(group.scales + row)) * (Fp4 ? 6 : 8);
  }

  KT_INLINE static void prepare(const Group& group, Index row, Floats<N> inverse, Scales& to) {
    const Floats<N> scale = load<N>(group.scales + row);
    const Words<N> mantissa = (bits<Words<N>>(scale) >> 16 & 0x7f) | 0x180;
    const Words<N> power = to_words<N>(power_of_two_in<N>(scale) * (16 * inverse));
    to.mantissas[0] = to_shorts<N, Transposed>(mantissa);
    to.powers[0] = to_shorts<N, Transposed>(power);
    if constexpr (!Fp4) {
      // Sixteen times the mantissa, as the codes are sixteen times theirs.
      const auto whole = bits<Floats<N>>((bits<Words<N>>(scale) & 0x7f0000) | (127 + 11) << 23);
      const auto correction = [whole](float code) KT_LAMBDA {
        const Floats<N> product = whole * code;
        return to_words<N>(rounded<N>(product) - product);
      };
      const Words<N> of_three = correction(3);
      to.corrections = bits<Bytes<N>>(
          pack_shorts<N>(pack_words<N>(of_three, correction(5)), pack_words<N>(of_three + of_three, correction(7))));
    }
  }

  KT_INLINE static Scales of_quad(const Scales* all, int vector, int row) {
    const Scales& of = all[vector];
    return {{pair_of_rows<N>(of.mantissas[0], row, 0), pair_of_rows<N>(of.mantissas[0], row, 1)},
            {pair_of_rows<N>(of.powers[0], row, 0), pair_of_rows<N>(of.powers[0], row, 1)},
            bits<Bytes<N>>(repeat_quad<N>(reinterpret_cast<const std::uint32_t*>(&of.corrections) + row))};
  }

  using Values = Words<N>[2];

  KT_INLINE static void load_quad(const QuadPlace& at, const Scales& scales, Values& to) {
    constexpr std::uint8_t kExact = 0x80;
    const Bytes<N> order = repeat<N>(pair_order<Transposed>());
    const std::uint32_t* const words = at.words + at.row + words_before(at.input);
    const auto stored = bits<Bytes<N>>(Transposed ? read_quads<N, true>(words) : read<Words<N>>(words));
    const auto ordered = bits<Words<N>>(lookup<N>(stored, order));
    const Bytes<N> nibbles =
        Transposed ? Nibbles<N>::spread(ordered) : Nibbles<N>::low_nibbles(ordered >> at.input % kLineInputs);
    const Bytes<4> ascending{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Bytes<N> values = lookup<N>(repeat<N>(Fp4 ? read<Bytes<4>>(kDoubledFp4) * 8 : (ascending - 8) * 16), nibbles);
    Bytes<N> corrections{};
    if constexpr (!Fp4) {
      const Bytes<4> tables{kExact, 12, 8, 4, kExact, 0, kExact, kExact, kExact, kExact, kExact, 0, kExact, 4, 8, 12};
      const Bytes<N> places = lookup<N>(repeat<N>(tables), nibbles) + repeat<N>(pair_order<Transposed>() / 4);
      corrections = with_signs<N>(lookup<N>(scales.corrections, places), values);
    }
    KT_UNROLL
    for (int i = 0; i < 2; ++i) to[i] = interleave<N>(values, corrections, i);
  }

  KT_INLINE static void weigh(const Values& values, const Scales& scales, Values& to) {
    KT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int own = Transposed ? i : 0;
      to[i] = multiply_fractions<N>(dot_bytes<N>(scales.mantissas[own], values[i]), scales.powers[own]);
    }
  }

  KT_INLINE static Words<N> finish(const Values& weights, const Scales& /*scales*/, int i) { return weights[i]; }
};

// Formats with offsets: a code is value x scale - offset in 16-bit integers. This skips the rounding to BF16, which
// only floats can do, at three times the cost. So a code is near the weight that the file itself holds. With `Table`, a
// code's value is looked up.
template <int N, int Bits, bool Transposed, bool Table>
class PlaneConverter {
 public:
  static constexpr float kUnit = 1;

  // In each 16 bits; if transposed, for each vector.
  struct Scales {
    Words<N> scales[2];
    Words<N> offsets[2];
  };

  using Values = Words<N>[2];

  KT_INLINE explicit PlaneConverter(const CodedBlocks& coded) : range_(coded.code) {
    if constexpr (Table) {
      table_ = bits<Bytes<N>>(broadcast<N>(read<Words<4>>(lines_of(coded.code)->values)));
      if (coded.code == Code::kInt4 || coded.code == Code::kNvFp4) {
        table_ <<= kRaised;
      } else {
        gain_ = 128;
      }
    }
  }

  KT_INLINE static Index words_before(Index /*input*/) { return 0; }

  KT_INLINE Floats<N> bound(const Group& group, Index row) const { return range_.bound<N>(group, row); }

  KT_INLINE void prepare(const Group& group, Index row, Floats<N> inverse, Scales& to) const {
    to.scales[0] = to_shorts<N, Transposed>(to_words<N>(load<N>(group.scales + row) * (inverse * gain_)));
    to.offsets[0] = to_shorts<N, Transposed>(to_words<N>(load<N>(group.offsets + row) * inverse));
  }

  KT_INLINE static Scales of_quad(const Scales* all, int vector, int row) {
    const Scales& of = all[vector];
    return {{pair_of_rows<N>(of.scales[0], row, 0), pair_of_rows<N>(of.scales[0], row, 1)},
            {pair_of_rows<N>(of.offsets[0], row, 0), pair_of_rows<N>(of.offsets[0], row, 1)}};
  }

  // Each value is the upper byte of its 16 bits.
  KT_INLINE void load_quad(const QuadPlace& at, const Scales& /*scales*/, Values& to) const {
    constexpr int kLowest = Table ? 0 : kRaised;
    Bytes<N> values = plane<kLowBits, kLowest>(at, 0);
    if constexpr (Bits > kLowBits) values |= plane<Bits - kLowBits, kLowest + kLowBits>(at, 2 * kLowBits);
    if constexpr (Table) values = lookup<N>(table_, values);
    KT_UNROLL
    for (int i = 0; i < 2; ++i)
      to[i] =
          bits<Words<N>>(lookup<N>(values, repeat<N>(interleave<4>(Bytes<4>{} + 0x80, pair_order<Transposed>(), i))));
  }

  KT_INLINE static void weigh(const Values& values, const Scales& scales, Values& to) {
    KT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int own = Transposed ? i : 0;
      const auto products = bits<Shorts<2 * N>>(multiply_fractions<N>(values[i], scales.scales[own]));
      to[i] = bits<Words<N>>(products - bits<Shorts<2 * N>>(scales.offsets[own]));
    }
  }

  KT_INLINE static Words<N> finish(const Values& weights, const Scales& /*scales*/, int i) { return weights[i]; }

 private:
  static constexpr int kLowBits = Bits < 4 ? 2 : 4;
  // Values are raised to six bits, so that a scale fits in 16.
  static constexpr int kRaised = 6 - Bits;

  // The quad's bits in the plane that begins with line `first`, moved to bit `To` of their bytes.
  template <int Width, int To>
  KT_INLINE static Bytes<N> plane(const QuadPlace& at, Index first) {
    const auto part = static_cast<std::size_t>(at.part);
    const std::uint32_t* const from = at.words + at.row + (first + part * Width / 2 + at.input * Width / 32) * kPanel;
    Words<N> words = !Transposed ? read<Words<N>>(from) : Width == 4 ? read_quads<N, true>(from) : repeat_quad<N>(from);
    if constexpr (Width == 1) words >>= part % 2 * 4;
    Ints<N> by;
    KT_UNROLL
    for (int lane = 0; lane < N; ++lane) by[lane] = To - (at.input + (Transposed ? lane : 0)) / 4 * Width % 8;
    words = words << bits<Words<N>>(by > 0 ? by : 0) >> bits<Words<N>>(by < 0 ? -by : 0);
    return bits<Bytes<N>>(words & ((1U << Width) - 1) * 0x01010101 << To);
  }

  Bytes<N> table_{};
  ValueRange range_;
  float gain_ = 128 >> kRaised;
};

}  // namespace
}  // namespace kt::vector
