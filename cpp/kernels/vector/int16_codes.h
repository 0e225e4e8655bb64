// Quantised weights straight to 16-bit codes, without a BF16 panel in between. A column's scale comes from what its
// groups can hold, not from its largest weight, so a step whose scales say too little about its columns is declined.
#pragma once

#include "kernels/vector/int16_converters.h"

namespace kt::vector {
namespace {

constexpr Index kPartsInBlock = kPanel / kPartInputs;
constexpr Index kPartsInStep = kInt16Depth / kPartInputs;

// Covers the rounding to BF16.
constexpr float kBoundSlack = 1 + 0x1p-7F;

// The groups of one step, loaded once for all its tiles.
template <int N>
class StepGroups {
 public:
  KT_INLINE StepGroups(const CodedBlocks& coded, float unit) : walk_(coded.records, unit) {
    const Group** next = groups_;
    for (Index block = 0; block < coded.blocks.count; ++block) {
      walk_.for_each_stretch([&](Index inputs) KT_LAMBDA {
        for (; inputs > 0; inputs -= kPartInputs) *next++ = &walk_.group();
      });
    }
  }

  KT_INLINE const Group& at(Index block, Index input) const {
    return *groups_[block * kPartsInBlock + input / kPartInputs];
  }

 private:
  GroupWalk<N, false, kPartsInStep> walk_;
  const Group* groups_[kPartsInStep];
};

// Both loops finish each quad during the next, since its chain of twenty cycles would fill a small scheduler.
template <class Tier, class Converter, bool Transposed>
class ScaledCodes {
  static constexpr int N = Tier::kLanes;
  static constexpr int V = Tier::kVectors;
  using Scales = typename Converter::Scales;

 public:
  KT_INLINE explicit ScaledCodes(const CodedBlocks& coded) : coded_(coded), groups_(coded, Converter::kUnit) {}

  KT_INLINE bool find_bounds(float* bounds) const {
    if constexpr (Transposed) return bound_inputs(bounds);
    return bound_rows(bounds);
  }

  [[gnu::noinline]] void convert(Index column, const Floats<N>* inverse, Int16Panel<Tier>& to,
                                 Prefetcher& prefetcher) const {
    if constexpr (Transposed) return convert_inputs(column, inverse, to, prefetcher);
    convert_rows(column, inverse, to, prefetcher);
  }

 private:
  KT_INLINE bool bound_rows(float* bounds) const {
    const Converter converter(coded_);
    Floats<N> most[kPanel / N] = {};
    const Group* last = nullptr;
    for (Index input = 0; input < coded_.blocks.count * kPanel; input += kPartInputs) {
      if (&groups_.at(0, input) == last) continue;
      last = &groups_.at(0, input);
      KT_UNROLL
      for (int v = 0; v < kPanel / N; ++v) most[v] = larger(most[v], converter.bound(*last, Index{v} * N));
    }
    KT_UNROLL
    for (int v = 0; v < kPanel / N; ++v) store(bounds + v * N, most[v] * kBoundSlack);
    return true;
  }

  // A group's inputs share the bound of its largest row, which must not stand far above the rest. A short group's
  // bound is nearer to its weights, and may stand higher.
  KT_INLINE bool bound_inputs(float* bounds) const {
    const float most_over_mean = coded_.records.group_columns <= 32 ? 5 : 3;
    const Converter converter(coded_);
    float most = 0;
    for (Index input = 0; input < kPanel; input += N) {
      if (input == 0 || &groups_.at(0, input) != &groups_.at(0, input - N)) {
        Floats<N> greatest[2] = {};
        Floats<N> sums[2] = {};
        for (Index block = 0; block < coded_.blocks.count; ++block) {
          KT_UNROLL
          for (int v = 0; v < kPanel / N; ++v) {
            const Floats<N> each = converter.bound(groups_.at(block, input), Index{v} * N);
            greatest[v % 2] = larger(greatest[v % 2], each);
            sums[v % 2] += each;
          }
        }
        most = greatest_lane<N>(larger(greatest[0], greatest[1]));
        const auto rows = static_cast<float>(coded_.blocks.count * kPanel);
        if (most * rows > most_over_mean * sum_lanes<N>(sums[0] + sums[1])) return false;
      }
      store(bounds + input, splat<Floats<N>>(most * kBoundSlack));
    }
    return true;
  }

  KT_INLINE void convert_rows(Index first_row, const Floats<N>* inverse, Int16Panel<Tier>& to,
                              Prefetcher& prefetcher) const {
    const Converter converter(coded_);
    const Index depth = coded_.blocks.count * kPanel;
    Pacer<kPanel / 4> pacer(prefetcher);
    Index parts = 0;
    _Pragma("GCC unroll 1") for (int v = 0; v < V; ++v) {
      const Index row = first_row + Index{v} * N;
      const Floats<N> factor = inverse[v];
      const Group* group = &groups_.at(0, 0);
      Scales scales;
      converter.prepare(*group, row, factor, scales);
      typename Converter::Values weights = {};
      Words<N> start{};
      _Pragma("GCC unroll 1") for (std::size_t at = 0; at < static_cast<std::size_t>(depth); at += kPartInputs) {
        const auto block = static_cast<Index>(at / kPanel);
        const auto input = static_cast<Index>(at % kPanel);
        if (const Group* next = &groups_.at(block, input); next != group) {
          group = next;
          converter.prepare(*group, row, factor, scales);
        }
        if (parts > 0 && parts % (kPartsInBlock * V) == 0) pacer = Pacer<kPanel / 4>(prefetcher);
        ++parts;
        for (int i = 0; i < 4 / V; ++i) pacer.fetch();
        const std::uint32_t* const from = coded_.words(block) + Converter::words_before(input);
        KT_UNROLL
        for (int step = 0; step < kPartInputs; step += 4) {
          typename Converter::Values values;
          converter.load_quad({from, input / kPartInputs, group, row, step}, scales, values);
          if (at + step > 0) finish(weights, scales, to.codes + (at + step - 4) / 2, v, start);
          Converter::weigh(values, scales, weights);
        }
      }
      finish(weights, scales, to.codes + (depth - 4) / 2, v, start);
      to.starts[v] = start;
    }
  }

  KT_INLINE static void finish(const typename Converter::Values& weights, const Scales& scales, Words<N> (*to)[V],
                               int v, Words<N>& start) {
    const Words<N> both[2] = {Converter::finish(weights, scales, 0), Converter::finish(weights, scales, 1)};
    put_quad<Tier>(to, v, both, start);
  }

  KT_INLINE void convert_inputs(Index first_input, const Floats<N>* inverse, Int16Panel<Tier>& to,
                                Prefetcher& prefetcher) const {
    constexpr int kInPart = kPartInputs / N;
    const Converter converter(coded_);
    Scales prepared[kPanel / N];
    const Group* group = nullptr;
    for (Index block = 0; block < coded_.blocks.count; ++block) {
      Pacer<kPanel / 4 * V / kInPart> pacer(prefetcher);
      _Pragma("GCC unroll 1") for (int first = 0; first < V; first += kInPart) {
        const Index input = first_input + Index{first} * N;
        if (group != &groups_.at(block, input)) {
          group = &groups_.at(block, input);
          const Floats<N> factor = inverse[first];
          for (int v = 0; v < kPanel / N; ++v) converter.prepare(*group, Index{v} * N, factor, prepared[v]);
        }
        const std::uint32_t* const from = coded_.words(block) + Converter::words_before(input);
        auto* codes = to.codes + block * kPanel / 2;
        Words<N> starts[kInPart];
        for (int v = 0; v < kInPart; ++v) starts[v] = to.starts[first + v];
        typename Converter::Values weights = {};
        _Pragma("GCC unroll 1") for (int vector = 0; vector < kPanel / N; ++vector) {
          KT_UNROLL
          for (int row = 0; row < N; row += 4, codes += 2) {
            pacer.fetch();
            const Scales scales = Converter::of_quad(prepared, vector, row);
            KT_UNROLL
            for (int v = 0; v < kInPart; ++v) {
              typename Converter::Values values;
              converter.load_quad({from, input / kPartInputs, group, Index{vector} * N + row, Index{v} * N}, scales,
                                  values);
              const int last = (v + kInPart - 1) % kInPart;
              if (vector + row + v > 0) finish(weights, scales, v > 0 ? codes : codes - 2, first + last, starts[last]);
              Converter::weigh(values, scales, weights);
            }
          }
        }
        finish(weights, prepared[0], codes - 2, first + kInPart - 1, starts[kInPart - 1]);
        for (int v = 0; v < kInPart; ++v) to.starts[first + v] = starts[v];
      }
    }
  }

  const CodedBlocks& coded_;
  StepGroups<N> groups_;
};

// FP8 whose rows share a scale needs no floats. The low nibble gives the code that the weight would have in the two
// highest binades, and the high one a signed power of four. The two lowest binades round to zero.
template <class Tier, bool Transposed>
class Fp8Codes {
  static constexpr int N = Tier::kLanes;
  static constexpr int V = Tier::kVectors;

 public:
  KT_INLINE explicit Fp8Codes(const CodedBlocks& coded) : coded_(coded), groups_(coded, Fp8Decoder<N>::kUnit) {}

  // FP8 holds columns far below its largest value, and 16-bit codes do not. So in the block with the largest scale,
  // every column must come near that value.
  KT_INLINE bool find_bounds(float* bounds) const {
    constexpr float kLargestFp8 = 448;
    constexpr std::uint8_t kLeastGreatest = 0x68;  // 64
    Index block = 0;
    for (Index other = 1; other < coded_.blocks.count; ++other) {
      if (scale_of(other) * scale_of(other) > scale_of(block) * scale_of(block)) block = other;
    }
    const float bound = __builtin_fabsf(scale_of(block)) * kLargestFp8 * kBoundSlack;
    if (!(bound >= kLeastMagnitude && bound <= kGreatestMagnitude)) return false;
    Words<N> falls_short{};
    for (Index column = 0; column < kPanel; column += N) {
      Bytes<N> most{};
      KT_UNROLL
      for (Index step = 0; step < kPanel; step += 4) {
        const Bytes<N> magnitudes = quad_at(coded_.words(block), column, step) & 0x7f;
        most = most > magnitudes ? most : magnitudes;
      }
      const auto reaches = bits<Bytes<N>>(most >= kLeastGreatest);
      falls_short |= bits<Words<N>>((interleave<N>(reaches, reaches, 0) | interleave<N>(reaches, reaches, 1)) == 0);
      store(bounds + column, splat<Floats<N>>(bound));
    }
    return sum_lanes<N, std::uint32_t>(falls_short) == 0;
  }

  [[gnu::noinline]] void convert(Index column, const Floats<N>* inverse, Int16Panel<Tier>& to,
                                 Prefetcher& prefetcher) const {
    const Words<8> powers{0, 1 << 1, 1 << 3, 1 << 5, 1 << 7, 1 << 9, 1 << 11, 1 << 13};
    const auto factors = ShortTable<N>::of(powers, -powers & 0xffff);
    for (Index block = 0; block < coded_.blocks.count; ++block) {
      const Floats<8> weights = rounded<8>(Floats<8>{8, 9, 10, 11, 12, 13, 14, 15} * 16.0F * scale_of(block));
      const auto times = [&](float factor)
                             KT_LAMBDA { return to_words<8>(weights * (factor * inverse[0][0])) & 0xffff; };
      const auto mantissas = ShortTable<N>::of(times(4), times(8));
      const std::uint32_t* const words = coded_.words(block);
      Pacer<kPanel / 4> pacer(prefetcher);
      Words<N> starts[V];
      for (int v = 0; v < V; ++v) starts[v] = to.starts[v];
      _Pragma("GCC unroll 1") for (Index step = 0; step < kPanel; step += 4) {
        pacer.fetch();
        KT_UNROLL
        for (int v = 0; v < V; ++v) {
          const auto quad = bits<Words<N>>(quad_at(words, column + Index{v} * N, step));
          const Bytes<N> low = Nibbles<N>::low_nibbles(quad);
          const Bytes<N> high = Nibbles<N>::low_nibbles(quad >> 4);
          const Words<N> both[2] = {multiply_fractions<N>(mantissas.pairs(low, 0), factors.pairs(high, 0)),
                                    multiply_fractions<N>(mantissas.pairs(low, 1), factors.pairs(high, 1))};
          put_quad<Tier>(to.codes + (block * kPanel + step) / 2, v, both, starts[v]);
        }
      }
      for (int v = 0; v < V; ++v) to.starts[v] = starts[v];
    }
  }

 private:
  KT_INLINE float scale_of(Index block) const { return groups_.at(block, 0).scales[0]; }

  // Four steps of N columns.
  KT_INLINE static Bytes<N> quad_at(const std::uint32_t* words, Index column, Index step) {
    if constexpr (!Transposed) return read<Bytes<N>>(words + step / 4 * kPanel + column);
    return Fp8Decoder<N>::transposed(read_quads<N, false>(words + column / 4 * kPanel + step), Words<N>{}).codes;
  }

  const CodedBlocks& coded_;
  StepGroups<N> groups_;
};

template <class Tier, class Codes>
[[gnu::noinline]] bool multiply_converted(const PanelProduct& product, const Int16Row* rows, const CodedBlocks& coded,
                                          std::uint8_t* missed, Prefetcher& prefetcher) {
  const Codes codes(coded);
  alignas(kCacheLine) float bounds[kPanel];
  if (!codes.find_bounds(bounds)) return false;
  multiply_columns<Tier>(product, rows, missed, prefetcher, [&](Index column, Int16Panel<Tier>& panel) KT_LAMBDA {
    Floats<Tier::kLanes> inverse[Tier::kVectors];
    set_scales<Tier>(bounds + column, panel, inverse);
    codes.convert(column, inverse, panel, prefetcher);
  });
  return true;
}

template <class Tier, bool Transposed, class Converter>
constexpr auto kMultiplyWith = &multiply_converted<Tier, ScaledCodes<Tier, Converter, Transposed>>;

template <class Tier, bool Transposed, class Decoder, bool ShortScale = false>
constexpr auto kMultiplyThroughFloats =
    kMultiplyWith<Tier, Transposed, FloatConverter<Tier::kLanes, Decoder, Transposed, ShortScale>>;

template <class Tier, bool Transposed, int Bits, bool Table = Bits == 4>
constexpr auto kMultiplyPlanes = kMultiplyWith<Tier, Transposed, PlaneConverter<Tier::kLanes, Bits, Transposed, Table>>;

template <class Tier, bool Transposed>
KT_INLINE auto kernel_for(const CodedBlocks& coded) {
  constexpr int N = Tier::kLanes;
  const Records& records = coded.records;
  const bool is_short = records.type == ScaleType::kBf16;
  if (coded.code == Code::kFp8) return &multiply_converted<Tier, Fp8Codes<Tier, Transposed>>;
  if (coded.code == Code::kFp4) return kMultiplyWith<Tier, Transposed, NibbleConverter<N, true, Transposed>>;
  if (coded.code == Code::kIq2) return kMultiplyPlanes<Tier, Transposed, 3, true>;
  if (records.offsets) {
    constexpr decltype(kMultiplyPlanes<Tier, Transposed, 2>) kOfBits[] = {
        kMultiplyPlanes<Tier, Transposed, 2>, kMultiplyPlanes<Tier, Transposed, 3>,
        kMultiplyPlanes<Tier, Transposed, 4>, kMultiplyPlanes<Tier, Transposed, 5>,
        kMultiplyPlanes<Tier, Transposed, 6>};
    return kOfBits[bits_of(coded.code) - 2];
  }
  if (coded.code == Code::kInt8) {
    return is_short ? kMultiplyThroughFloats<Tier, Transposed, Int8Decoder<N>, true>
                    : kMultiplyThroughFloats<Tier, Transposed, Int8Decoder<N>>;
  }
  return is_short && !records.zero_points ? kMultiplyWith<Tier, Transposed, NibbleConverter<N, false, Transposed>>
                                          : kMultiplyThroughFloats<Tier, Transposed, Int4Decoder<N>>;
}

template <class Tier>
bool multiply_int16_codes(const PanelProduct& product, const Int16Row* rows, const CodedBlocks& coded, bool transposed,
                          std::uint8_t* missed, Prefetcher& prefetcher) {
  const auto multiply = transposed ? kernel_for<Tier, true>(coded) : kernel_for<Tier, false>(coded);
  return multiply(product, rows, coded, missed, prefetcher);
}

// Codes have to be decoded anyway, and those with offsets become integers more quickly than floats.
constexpr Index least_int16_rows(const Format& format) {
  if (!feeds_int16(format)) return 10;
  return format.has_offsets() ? 1 : 5;
}

template <class Tier>
constexpr Int16Kernels make_int16_table() {
  return {pack_int16<Tier>, multiply_int16<Tier>, multiply_int16_codes<Tier>, int16_passes<Tier>, least_int16_rows};
}

}  // namespace
}  // namespace kt::vector
