// Both sides of a product of 8-bit integers. No float is added to a product on the way to a code, so a fused
// multiply-add cannot make one tier's codes differ from another's.
#pragma once

#include "kernels/int8.h"
#include "kernels/vector/groups.h"
#include "kernels/vector/int16.h"

namespace kt::vector {
namespace {

// A row whose codes are on average smaller than this gets a row of remainders. docs/int8.md has the measurements.
constexpr Index kLeastMeanCode = 4;
constexpr int kRemainderBits = 7;

// Magnitudes are ordered as integers, with Inf and NaN last.
template <class T>
KT_INLINE float scale_values(const T* from, const float* factors, Index columns, float* __restrict to) {
  auto greatest = bits<std::int32_t>(kLeastScale);
  for (Index k = 0; k < columns; ++k) {
    if constexpr (std::is_same_v<T, Bf16>) {
      to[k] = to_float(from[k]) * factors[k];
    } else {
      to[k] = from[k] * factors[k];
    }
    greatest = larger(bits<std::int32_t>(to[k]) & 0x7fffffff, greatest);
  }
  return bits<float>(greatest);
}

// These loops are left to the compiler's vectoriser, which narrows as well as intrinsics would.
template <int N>
void quantise_rows(Rows a, Index rows, Index columns, const Int8Weights& weights, Int8Row* __restrict to) {
  alignas(kCacheLine) float factors[kInt8Depth];
  alignas(kCacheLine) float values[kInt8Depth] = {};
  for (float& factor : factors) factor = 1;
  for (Index block = 0; weights.scales_a() && block < weights.coded.blocks.count; ++block) {
    Group group;
    load_group<N, false>(weights.coded.records, weights.coded.records.from(block).first, 1, group);
    __builtin_memcpy(factors + block * kPanel, group.scales, sizeof(group.scales));
  }

  auto count = static_cast<std::int32_t>(rows);
  for (std::int32_t row = 0; row < rows; ++row) {
    const float greatest =
        with_type(a.type, [&]<class T>(T) KT_LAMBDA { return scale_values(a.row<T>(row), factors, columns, values); });
    if (!(greatest < __builtin_inff())) {
      to[row] = {.codes = {}, .scale = __builtin_nanf(""), .start = 0, .target = row, .count = 0};
      continue;
    }
    const float inverse = (127 << kRemainderBits) / greatest;
    const auto fine = [&](Index k) KT_LAMBDA { return static_cast<std::int16_t>(values[k] * inverse); };
    const auto coarse = [&](Index k) KT_LAMBDA {
      return static_cast<std::int16_t>(static_cast<std::int16_t>(fine(k) + (1 << (kRemainderBits - 1))) >>
                                       kRemainderBits);
    };
    const auto fill = [&](Int8Row& of, float scale, const auto& code_of) KT_LAMBDA {
      std::int16_t sum = 0;
      std::int16_t magnitudes = 0;
      for (Index k = 0; k < kInt8Depth; ++k) {
        const auto code = static_cast<std::int16_t>(code_of(k));
        of.codes[k] = static_cast<std::int8_t>(code);
        sum = static_cast<std::int16_t>(sum + code);
        magnitudes = static_cast<std::int16_t>(magnitudes + (code < 0 ? -code : code));
      }
      of.scale = scale;
      of.start = -128 * sum;
      of.target = row;
      return magnitudes;
    };
    const Index magnitudes = fill(to[row], greatest / 127, coarse);
    if (magnitudes == 0 || magnitudes >= kLeastMeanCode * columns) continue;
    fill(to[count++], 1 / inverse, [&](Index k) KT_LAMBDA { return fine(k) - coarse(k) * (1 << kRemainderBits); });
  }
  to->count = count;
}

// Each signed byte times its word's multiplier, over 128, to the nearest. Both halves of a word hold the multiplier.
template <int N>
KT_INLINE Words<N> rescale(Words<N> codes, Words<N> multipliers) {
  using Pairs = Shorts<2 * N>;
  const auto times = [multipliers](Pairs high_bytes) KT_LAMBDA {
#ifdef __AVX2__
    if constexpr (N >= 8) return bits<Pairs>(multiply_fractions<N>(bits<Words<N>>(high_bytes), multipliers));
#endif
    return bits<Pairs>(((bits<SignedShorts<2 * N>>(high_bytes) >> 8) * bits<SignedShorts<2 * N>>(multipliers) + 64) >>
                       7);
  };
  const auto pairs = bits<Pairs>(codes);
  return bits<Words<N>>((times(pairs << 8) & 0xff) | times(pairs & 0xff00) << 8);
}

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

template <int N, class Decoder>
class Int8Packer {
 public:
  KT_INLINE Int8Packer(const Int8Weights& weights, Int8Panel& panel) : weights_(weights), panel_(panel) {}

  template <bool Grouped>
  KT_INLINE void pack(std::uint32_t offset, std::uint32_t* to, Prefetcher& prefetcher) {
    GroupWalk<N, false> walk(weights_.coded.records, kUnit);
    if constexpr (Grouped) {
      share_scales();
    } else {
      for (Index i = 0; i < kPanel; i += N)
        store(panel_.scales + i, weights_.transposed ? splat<Floats<N>>(kUnit) : load<N>(walk.group().scales + i));
    }
    panel_.codes = to != nullptr ? to : weights_.coded.words(0);
    for (Index block = 0; to != nullptr && block < weights_.coded.blocks.count; ++block, to += kInt8BlockWords) {
      if (weights_.transposed && kLines == 1 && !Grouped) {
        transpose_codes<N>(weights_.coded.words(block), offset, to, prefetcher);
        continue;
      }
      alignas(kCacheLine) std::uint32_t upright[kInt8BlockWords];
      recode<Grouped>(walk, weights_.coded.words(block), offset, weights_.transposed ? upright : to, prefetcher);
      Prefetcher nothing;
      if (weights_.transposed) transpose_codes<N>(upright, 0, to, nothing);
    }
  }

 private:
  static constexpr bool kIsFp4 = std::is_same_v<Decoder, Fp4Decoder<N>>;
  static constexpr float kUnit = Decoder::kUnit * 0x1p24F;  // of a decoder's signed bytes
  static constexpr Index kLines = Decoder::kPairs / 2;      // of a panel, for one of the weights
  static constexpr Index kLineDepth = 4 * kLines;
  static constexpr int kVectors = kPanel / N;

  // The magnitudes of a group's scales, but zero where all of a row's weights are: quantisers give those any scale. A
  // negative scale counts a little more, since -128 has no opposite.
  KT_INLINE static void find_demands(const Group& group, const std::uint32_t* words, Index depth,
                                     Floats<N> (&demands)[kVectors]) {
    Words<N> used[kVectors] = {};
    _Pragma("GCC unroll 1") for (; depth > 0; depth -= kLineDepth, words += kPanel) {
      KT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const auto zero = kLines == 1 || kIsFp4 ? Words<N>{} : read<Words<N>>(group.zero_points + v * N);
        used[v] |= read<Words<N>>(words + v * N) ^ (zero | zero << 4);
      }
    }
    KT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats<N> scales = load<N>(group.scales + v * N);
      const auto all_zero = (kIsFp4 ? used[v] & 0x77777777 : used[v]) == 0;
      demands[v] = all_zero ? Floats<N>{} : larger(scales, scales * (-128.0F / 127));
    }
  }

  KT_INLINE void share_scales() {
    float* const greatest = panel_.scales;
    for (Index i = 0; i < kPanel; ++i) greatest[i] = kLeastScale;
    GroupWalk<N, false> walk(weights_.coded.records, kUnit);
    for (Index block = 0; block < weights_.coded.blocks.count; ++block) {
      Index first = 0;
      walk.for_each_stretch([&](Index depth) KT_LAMBDA {
        Floats<N> demands[kVectors];
        find_demands(walk.group(), weights_.coded.words(block) + first * (kPanel / kLineDepth), depth, demands);
        if (weights_.transposed) {
          KT_UNROLL
          for (int v = 1; v < kVectors; ++v) demands[0] = larger(demands[0], demands[v]);
          const auto most = splat<Floats<4>>(larger(greatest[first], greatest_lane<N>(demands[0])));
          for (Index i = first; i < first + depth; i += 4) store(greatest + i, most);
        } else {
          KT_UNROLL
          for (int v = 0; v < kVectors; ++v) store(greatest + v * N, larger(load<N>(greatest + v * N), demands[v]));
        }
        first += depth;
      });
    }
    // What the codes of the largest scale are multiplied by. A power of two keeps FP4's next three scales exact too.
    const float gain = kLines == 1 ? 1 : (kIsFp4 || weights_.coded.records.zero_points ? 8 : 15);
    for (Index i = 0; i < kPanel; ++i) {
      inverses_[i] = 256 * gain / greatest[i];
      greatest[i] /= gain;
    }
  }

  // For `rescale`, in the group that begins at step `first` of a block. Only a group of zeros can be out of range.
  KT_INLINE Words<N> multipliers(const Group& group, Index first, Index row) const {
    const Floats<N> inverse = weights_.transposed ? splat<Floats<N>>(inverses_[first]) : load<N>(inverses_ + row);
    const Floats<N> doubled = load<N>(group.scales + row) * inverse;
    const auto whole = __builtin_convertvector(larger(doubled, -doubled) < 4096 ? doubled : Floats<N>{}, Ints<N>);
    const auto nearest = bits<Words<N>>(whole - whole / 2);
    return (nearest & 0xffff) | nearest << 16;
  }

  template <bool Grouped>
  KT_INLINE void recode(GroupWalk<N, false>& walk, const std::uint32_t* words, std::uint32_t offset, std::uint32_t* to,
                        Prefetcher& prefetcher) const {
    Pacer<kInt8BlockWords / kLines / kWordsInLine> pacer(prefetcher);
    Index first = 0;
    walk.for_each_stretch([&](Index depth) KT_LAMBDA {
      Words<N> by[kVectors];
      KT_UNROLL
      for (int v = 0; v < kVectors; ++v) by[v] = Grouped ? multipliers(walk.group(), first, v * N) : Words<N>{};
      _Pragma("GCC unroll 1") for (Index left = depth; left > 0; left -= kLineDepth) {
        KT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if (v * N % kWordsInLine == 0) pacer.fetch();
          const auto put_line = [&](Index line, Words<N> codes) KT_LAMBDA {
            write(to + line * kPanel + v * N, (Grouped ? rescale<N>(codes, by[v]) : codes) ^ offset);
          };
          const auto decoder = Decoder::of(read<Words<N>>(words + v * N), walk.group().zero_points + v * N);
          if constexpr (kLines == 1) {
            put_line(0, decoder.words);
          } else {
            put_line(0, decoder.lower.words);
            put_line(1, decoder.upper.words);
          }
        }
        words += kPanel;
        to += kLines * kPanel;
      }
      first += depth;
    });
  }

  const Int8Weights weights_;  // a copy, which no store of codes can change
  Int8Panel& panel_;
  alignas(kCacheLine) float inverses_[kPanel];
};

template <int N>
void pack_int8(const Int8Weights& weights, bool as_unsigned, std::uint32_t* scratch, Int8Panel& to,
               Prefetcher& prefetcher) {
  const std::uint32_t offset = as_unsigned ? 0x80808080 : 0;
  with_decoder<N>(weights.coded.code, [&]<class Decoder>(Decoder*) KT_LAMBDA {
    if constexpr (!std::is_same_v<Decoder, Fp8Decoder<N>>) {
      Int8Packer<N, Decoder> packer(weights, to);
      if (weights.grouped) return packer.template pack<true>(offset, scratch, prefetcher);
      packer.template pack<false>(offset, scratch, prefetcher);
    }
  });
}

}  // namespace
}  // namespace kt::vector
