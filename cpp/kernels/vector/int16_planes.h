// The converter of formats with offsets: a code is value x scale - offset in 16-bit integers. It skips the rounding to
// BF16, which only floats can do, at three times the cost. So a code is near the weight that the file itself holds.
#pragma once

#include "kernels/vector/int16_converters.h"

namespace kt::vector {
namespace {

// With `Table`, a code's value is looked up.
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

  KT_INLINE explicit PlaneConverter(const CodedBlocks& coded) {
    if constexpr (Table) {
      table_ = bits<Bytes<N>>(broadcast<N>(read<Words<4>>(lines_of(coded.code)->values)));
      if (coded.code != Code::kInt4) centre_ = 0, radius_ = greatest_magnitude(coded.code);
      if (coded.code == Code::kInt4 || coded.code == Code::kNvFp4) {
        table_ <<= kRaised;
      } else {
        gain_ = 128;
      }
    }
  }

  KT_INLINE static Index words_before(Index /*input*/) { return 0; }

  KT_INLINE Floats<N> bound(const Group& group, Index row) const {
    const Floats<N> scale = load<N>(group.scales + row);
    return magnitude_of<N>(scale) * radius_ + magnitude_of<N>(scale * centre_ - load<N>(group.offsets + row));
  }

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

  // That of IQ4 also serves the IQ3 codes, which come near it.
  KT_INLINE static float greatest_magnitude(Code code) {
    if (code == Code::kNvFp4) return kDoubledFp4[7];
    return code == Code::kIq2 ? kIq2Magnitudes[2] : 127;
  }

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
  float centre_ = ((1 << Bits) - 1) / 2.0F;  // of the values
  float radius_ = centre_;
  float gain_ = 128 >> kRaised;
};

}  // namespace
}  // namespace kt::vector
