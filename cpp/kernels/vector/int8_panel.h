// Quantised weights as a panel of 8-bit integers. Whatever the format, a stored code is read as an unsigned byte, and
// its integer is that byte times a multiplier plus an addend, which both come from its group. Only exact products are
// added to on the way, so a fused multiply-add cannot make one tier's integers differ from another's.
#pragma once

#include "kernels/int8.h"
#include "kernels/vector/planes.h"

namespace kt::vector {
namespace {

constexpr std::uint32_t kSignBits = 0x80808080;
constexpr int kFractionBits = 8;

constexpr int lower_half(int lane) { return lane & ~1; }

// The lower 16 bits of each word, in both of its halves.
template <int N>
KT_INLINE Shorts<2 * N> doubled_halves(Words<N> words) {
  return shuffle<lower_half>(bits<Shorts<2 * N>>(words), bits<Shorts<2 * N>>(words));
}

// The nearest integers, modulo 2^16, in both halves of their words.
template <int N>
KT_INLINE Shorts<2 * N> nearest_shorts(Floats<N> values) {
  asm("" : "+m"(values));  // keeps the sum apart from a product
  return doubled_halves<N>(bits<Words<N>>(values + 0x1.8p23F));
}

// For N rows of a group, with kFractionBits bits of fraction. A product may wrap around, since its sum comes back.
template <int N>
struct Rescaling {
  Shorts<2 * N> multipliers;
  Shorts<2 * N> addends;

  KT_INLINE Words<N> operator()(Words<N> bytes) const {
    const auto pairs = bits<Shorts<2 * N>>(bytes);
    const Shorts<2 * N> even = (pairs & 0xff) * multipliers + addends;
    const Shorts<2 * N> odd = (pairs >> 8) * multipliers + addends;
#ifdef __AVX512BW__
    if constexpr (N == 16) {
      const auto down = bits<__m512i>(repeat<N>(Words<4>{0, 4, 8, 12} * 0x01010101 + 0x03030101));
      return bits<Words<N>>(
          _mm512_mask_shuffle_epi8(bits<__m512i>(odd), 0x5555555555555555, bits<__m512i>(even), down));
    }
#endif
    return bits<Words<N>>(even >> 8 | (odd & 0xff00));
  }
};

constexpr int quad_transposed(int lane) { return (lane & ~15) | (lane & 3) << 2 | (lane >> 2 & 3); }

// A block is 16 x 16 quads of 4 x 4 codes: both the quads and the block are transposed.
template <int N>
KT_INLINE void transpose_codes(const std::uint32_t* from, std::uint32_t offset, std::uint32_t* to,
                               Prefetcher& prefetcher) {
  Pacer<kInt8BlockWords / kWordsInLine> pacer(prefetcher);
  _Pragma("GCC unroll 1") for (Index row = 0; row < kPanel; row += 4, to += kPanel) {
    KT_UNROLL
    for (Index column = 0; column < kPanel; column += N) {
      if (column % kWordsInLine == 0) pacer.fetch();
      const std::uint32_t* const first = from + column / 4 * kPanel + row;
      Bytes<N> quads;
      if constexpr (kHasLookup<N>) {
        const Bytes<4> order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
        quads = lookup<N>(bits<Bytes<N>>(read_quads<N, false>(first)), repeat<N>(order));
      } else {
        quads = shuffle<quad_transposed>(read<Bytes<N>>(first), read<Bytes<N>>(first));
      }
      write(to + column, bits<Words<N>>(quads) ^ offset);
    }
  }
}

// `Decoder` is Int8Decoder or a PlaneDecoder. `Signed` says that its values are, and need 128 added.
template <int N, class Decoder, bool Signed>
class Int8Packer {
 public:
  // `flips` are the sign bits, if the panel is to be unsigned.
  KT_INLINE Int8Packer(const Int8Weights& weights, std::uint32_t flips, Int8Panel& panel)
      : coded_(weights.coded),
        transposed_(weights.transposed),
        flips_(flips),
        panel_(panel),
        walk_(weights.coded.records, is_fp4() ? 0.5F : 1) {}

  // With one scale for each row.
  KT_INLINE void copy(std::uint32_t* to, Prefetcher& prefetcher) {
    for (Index i = 0; i < kPanel; i += N)
      store(panel_.scales + i, transposed_ ? splat<Floats<N>>(is_fp4() ? 0.5F : 1) : load<N>(walk_.group().scales + i));
    for (Index block = 0; to != nullptr && block < coded_.blocks.count; ++block, to += kInt8BlockWords) {
      if (kIsInt8 && transposed_) {
        transpose_codes<N>(coded_.words(block), flips_, to, prefetcher);
        continue;
      }
      put_block(to, prefetcher, [&](std::uint32_t* upright, Pace& pace) KT_LAMBDA {
        for_each_stretch([&](const Stretch& stretch) KT_LAMBDA {
          Bytes<N> subtracted[kVectors];
          KT_UNROLL
          for (int v = 0; v < kVectors; ++v) subtracted[v] = bits<Bytes<N>>(zeros(*stretch.group, v * N) ^ flips_);
          convert(block, stretch.inputs, upright, pace, [&](int v, Words<N> bytes) KT_LAMBDA {
            return bits<Words<N>>(bits<Bytes<N>>(bytes) - subtracted[v]);
          });
        });
      });
    }
  }

  KT_INLINE void rescale(std::uint32_t* to, Prefetcher& prefetcher) {
    share_scales();
    const Stretch* next = stretches_;
    for (Index block = 0; block < coded_.blocks.count; ++block, to += kInt8BlockWords) {
      put_block(to, prefetcher, [&](std::uint32_t* upright, Pace& pace) KT_LAMBDA {
        do {
          Rescaling<N> of[kVectors];
          KT_UNROLL
          for (int v = 0; v < kVectors; ++v) of[v] = rescaling(*next, v * N);
          convert(block, next->inputs, upright, pace, [&](int v, Words<N> bytes) KT_LAMBDA { return of[v](bytes); });
        } while (next++->inputs.end < kPanel);
      });
    }
  }

 private:
  static constexpr bool kIsInt8 = !kDecodesPlanes<Decoder>;
  static constexpr int kVectors = kPanel / N;
  static constexpr Index kMostStretches = kInt8Depth / kGroupMultiple;
  using Pace = Pacer<kLinesInBlock * kPanel / kWordsInLine>;

  // The inputs of one block that are in one group.
  struct Stretch {
    const Group* group;
    Range inputs;
  };

  KT_INLINE bool is_fp4() const { return Signed && coded_.code == Code::kFp4; }

  // Those of the walk's next block.
  KT_INLINE void for_each_stretch(const auto& body) {
    Index first = 0;
    walk_.for_each_stretch([&](Index depth) KT_LAMBDA {
      body(Stretch{&walk_.group(), {first, first + depth}});
      first += depth;
    });
  }

  // The bytes that stand for zero, before any offset.
  KT_INLINE Words<N> zeros(const Group& group, Index row) const {
    if (Signed) return splat<Words<N>>(kSignBits);
    return coded_.records.offsets ? Words<N>{} : read<Words<N>>(group.zero_points + row);
  }

  // Without offsets: the magnitudes of a group's scales, but zero where all of a row's weights are, since quantisers
  // give those any scale. A negative scale counts a little more, since -128 has no opposite.
  KT_INLINE void find_demands(Index block, const Stretch& stretch, Floats<N> (&demands)[kVectors]) const {
    constexpr Index kInputsInWord = kIsInt8 ? 4 : 8;
    const Group& group = *stretch.group;
    Words<N> used[kVectors] = {};
    _Pragma("GCC unroll 1") for (Index input = stretch.inputs.begin; input < stretch.inputs.end;
                                 input += kInputsInWord) {
      const std::uint32_t* const words = coded_.words(block) + input * (kPanel / kInputsInWord);
      KT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const auto zero = Signed ? Words<N>{} : read<Words<N>>(group.zero_points + v * N);
        used[v] |= read<Words<N>>(words + v * N) ^ (zero | zero << 4);
      }
    }
    KT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats<N> scales = load<N>(group.scales + v * N);
      const auto all_zero = (Signed && !kIsInt8 ? used[v] & 0x77777777 : used[v]) == 0;
      demands[v] = all_zero ? Floats<N>{} : larger(scales, scales * (-128.0F / 127));
    }
  }

  KT_INLINE void share_scales() {
    float* const greatest = panel_.scales;
    for (Index i = 0; i < kPanel; i += N) store(greatest + i, splat<Floats<N>>(kLeastScale));
    const ValueRange values(coded_.code);
    Floats<N> of_stretch[kPanel / kGroupMultiple] = {};  // transposed, every block has the same stretches
    Stretch* next = stretches_;
    for (Index block = 0; block < coded_.blocks.count; ++block) {
      for_each_stretch([&](const Stretch& stretch) KT_LAMBDA {
        *next++ = stretch;
        Floats<N> demands[kVectors];
        if (coded_.records.offsets) {
          KT_UNROLL
          for (int v = 0; v < kVectors; ++v) demands[v] = values.bound<N>(*stretch.group, v * N);
        } else {
          find_demands(block, stretch, demands);
        }
        if (transposed_) {
          const auto [first, end] = stretch.inputs;
          Floats<N>& so_far = of_stretch[first / kGroupMultiple];
          KT_UNROLL
          for (int v = 1; v < kVectors; ++v) demands[0] = larger(demands[0], demands[v]);
          so_far = larger(demands[0], so_far);
          if (block + 1 < coded_.blocks.count) return;
          const auto most = splat<Floats<4>>(larger(kLeastScale, greatest_lane<N>(so_far)));
          for (Index i = first; i < end; i += 4) store(greatest + i, most);
        } else {
          KT_UNROLL
          for (int v = 0; v < kVectors; ++v) store(greatest + v * N, larger(load<N>(greatest + v * N), demands[v]));
        }
      });
    }
    // What the largest demand becomes. A power of two keeps FP4's next three scales exact too.
    float gain = is_fp4() || coded_.records.zero_points ? 8 : 15;
    if (kIsInt8) gain = 1;
    if (coded_.records.offsets) gain = 127;
    for (Index i = 0; i < kPanel; i += N) {
      const Floats<N> most = load<N>(greatest + i);
      store(inverses_ + i, (1 << kFractionBits) * gain / most);
      store(greatest + i, most / gain);
    }
  }

  // Only a group of zeros can have a multiplier out of range, and there the addend cancels it.
  KT_INLINE Rescaling<N> rescaling(const Stretch& stretch, Index row) const {
    const Group& group = *stretch.group;
    const Floats<N> inverse =
        transposed_ ? splat<Floats<N>>(inverses_[stretch.inputs.begin]) : load<N>(inverses_ + row);
    const auto multipliers = nearest_shorts<N>(load<N>(group.scales + row) * inverse);
    auto addends = bits<Shorts<2 * N>>(splat<Words<N>>((flips_ & 0xff00ff00) | 0x00800080));  // with a half, to round
    if (coded_.records.offsets) addends -= nearest_shorts<N>(load<N>(group.offsets + row) * inverse);
    if (Signed || !coded_.records.offsets) addends -= multipliers * (bits<Shorts<2 * N>>(zeros(group, row)) >> 8);
    return {multipliers, addends};
  }

  // `fill(upright, pace)` writes the block as it is stored.
  KT_INLINE void put_block(std::uint32_t* to, Prefetcher& prefetcher, const auto& fill) const {
    alignas(kCacheLine) std::uint32_t upright[kInt8BlockWords];
    Pace pace(prefetcher);
    fill(transposed_ ? upright : to, pace);
    Prefetcher nothing;
    if (transposed_) transpose_codes<N>(upright, 0, to, nothing);
  }

  // Writes `integers_of(v, bytes)` for each vector v of rows, and each four of the inputs.
  KT_INLINE void convert(Index block, Range inputs, std::uint32_t* to, Pace& pace, const auto& integers_of) const {
    const std::uint32_t* const words = coded_.words(block);
    const Line* line = lines_of(is_fp4() ? Code::kNvFp4 : coded_.code) + inputs.begin / kLineInputs;
    _Pragma("GCC unroll 1") for (Index at = inputs.begin * (kPanel / 4); at < inputs.end * (kPanel / 4);
                                 at += 2 * kPanel, ++line) {
      KT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v * N % kWordsInLine == 0) pace.fetch();
        Words<N> both[2];
        KT_UNROLL
        for (Index half = 0; half < 2; ++half) {
          if constexpr (kIsInt8) {
            both[half] = read<Words<N>>(words + at + half * kPanel + v * N);
          } else {
            both[half] = Decoder::upright(words + v * N, *line, half).words;
          }
        }
        KT_UNROLL
        for (Index half = 0; half < 2; ++half)
          write(to + at + half * kPanel + v * N, integers_of(v, Signed ? both[half] ^ kSignBits : both[half]));
      }
    }
  }

  const CodedBlocks coded_;  // a copy, which no store of codes can change
  const bool transposed_;
  const std::uint32_t flips_;
  Int8Panel& panel_;
  GroupWalk<N, false, kMostStretches> walk_;
  Stretch stretches_[kMostStretches];
  alignas(kCacheLine) float inverses_[kPanel];
};

template <int N, class Decoder, bool Signed>
[[gnu::noinline]] void pack_int8_with(const Int8Weights& weights, std::uint32_t flips, std::uint32_t* scratch,
                                      Int8Panel& to, Prefetcher& prefetcher) {
  Int8Packer<N, Decoder, Signed> packer(weights, flips, to);
  if constexpr (!std::is_same_v<Decoder, PlaneDecoder<N, true, Signed>>) {
    if (!weights.grouped) return packer.copy(scratch, prefetcher);
  }
  packer.rescale(scratch, prefetcher);
}

template <int N>
void pack_int8(const Int8Weights& weights, bool as_unsigned, std::uint32_t* scratch, Int8Panel& to,
               Prefetcher& prefetcher) {
  const Code code = weights.coded.code;
  auto* pack = &pack_int8_with<N, PlaneDecoder<N, true>, false>;
  if (bits_of(code) == 4) pack = pack_int8_with<N, PlaneDecoder<N, false>, true>;
  if (code == Code::kInt4) pack = pack_int8_with<N, PlaneDecoder<N, false, false>, false>;
  if (code == Code::kIq2) pack = pack_int8_with<N, PlaneDecoder<N, true, true>, true>;
  if (code == Code::kInt8) pack = pack_int8_with<N, Int8Decoder<N>, true>;
  to.codes = scratch != nullptr ? scratch : weights.coded.words(0);
  pack(weights, as_unsigned ? kSignBits : 0, scratch, to, prefetcher);
}

}  // namespace
}  // namespace kt::vector
