// Blocks of codes into BF16 panels, or straight into a product of very few rows.
#pragma once

#include "kernels/table.h"
#include "kernels/vector/codes.h"

namespace kt::vector {
namespace {

template <int N>
KT_INLINE Words<N> load_bytes(const std::byte* from) {
  using Narrow = typename VectorOf<std::uint8_t, N>::Type;
#ifdef __AVX512F__
  if constexpr (N == 16) return bits<Words<N>>(_mm512_maskz_cvtepu8_epi32(0xffff, read<__m128i>(from)));
#endif
#ifdef __AVX2__
  if constexpr (N == 8) return bits<Words<N>>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#endif
  return __builtin_convertvector(read<Narrow>(from), Words<N>);
}

template <int N>
KT_INLINE Floats<N> load_scales(ScaleType type, const std::byte* from) {
  if (type == ScaleType::kBf16) return load<N>(reinterpret_cast<const Bf16*>(from));
  if (type == ScaleType::kF32) return read<Floats<N>>(from);
  if (type == ScaleType::kE8M0) return bits<Floats<N>>(load_bytes<N>(from) << 23);
  const Words<N> half = widen<N>(read<Halves<N>>(from));
  const Words<N> magnitude = half & 0x7fff;
  const auto subnormal = bits<Words<N>>(to_floats<N>(magnitude) * 0x1p-24F);
  const Words<N> value = bits<Ints<N>>(magnitude) < 0x400 ? subnormal : (magnitude << 13) + (112 << 23);
  return bits<Floats<N>>(value | (half & 0x8000) << 16);
}

// One record, ready for the decoders.
struct alignas(kCacheLine) Group {
  float scales[kPanel];
  std::uint32_t zero_points[kPanel];
};

// Walks along the depth of some blocks, a stretch of one group and one block at a time.
template <int N>
class GroupWalk {
 public:
  KT_INLINE GroupWalk(const Records& records, float unit) : records_(records), unit_(unit) {
    for (Index row = 0; row < kPanel; row += N) write(group_.zero_points + row, splat<Words<N>>(0x08080808U));
    record_ = records.at(0);
    left_ = first_left_ = records.group_columns - records.first_column % records.group_columns;
    column_record_ = record_;
    load_record();
  }

  KT_INLINE const Group& group() const { return group_; }

  // Calls `body(depth)` for each stretch of the next block.
  template <class Body>
  KT_INLINE void for_each_stretch(const Body& body) {
    for (Index step = 0; step < kPanel;) {
      if (record_ != loaded_) load_record();
      const Index depth = lesser(left_, kPanel - step);
      body(depth);
      step += depth;
      if ((left_ -= depth) > 0) continue;
      record_ += records_.bytes;
      left_ = records_.group_columns;
    }
    if (records_.column_step > 0) return;
    record_ = column_record_ += records_.byte_step;
    left_ = first_left_;
  }

 private:
  [[gnu::noinline]] void load_record() {
    const std::byte* const record = loaded_ = record_;
    const ScaleType type = records_.type;
    const float unit = unit_;
    if (!records_.per_row) {
      const auto scale = splat<Floats<N>>(load_scales<1>(type, record)[0] * unit);
      for (Index row = 0; row < kPanel; row += N) write(group_.scales + row, scale);
      return;
    }
    for (Index row = 0; row < kPanel; row += N) {
      write(group_.scales + row, load_scales<N>(type, record + row * size_of(type)) * unit);
    }
    if (!records_.zero_points) return;
    for (Index row = 0; row < kPanel; row += N) {
      write(group_.zero_points + row, load_bytes<N>(record + kPanel * size_of(type) + row) * 0x01010101);
    }
  }

  Group group_;
  Records records_;
  float unit_;
  const std::byte* record_;
  const std::byte* column_record_;  // the first of the current block, while walking down a column of blocks
  const std::byte* loaded_ = nullptr;
  Index left_;  // steps of the depth that `record_` still serves
  Index first_left_;
};

// Spreads one run of the prefetcher over `Times` calls, without a branch. A call must stand for at most a cache line.
template <Index Times>
class Pacer {
 public:
  KT_INLINE explicit Pacer(Prefetcher& prefetcher) : run_(prefetcher.next_run()) {
    run_.step = ceil_div(run_.step * Prefetcher::kSteps, Times);
  }

  KT_INLINE void fetch() {
    prefetch_to_l2(run_.address);
    run_.address += run_.step;
  }

 private:
  Prefetcher::Run run_;
};

// Rounds to BF16's precision, ties to even. The product by 65535 has no room for a float's lower 16 bits, and the
// fused subtraction recovers the rest exactly. That is two instructions, where integers take four.
template <int N>
KT_INLINE Words<N> round_upper_halves(Floats<N> values) {
#ifdef __AVX512F__
  if constexpr (N == 16) return bits<Words<N>>(_mm512_fmsub_ps(values, splat<Floats<N>>(65536.F), values * 65535.F));
#endif
#ifdef __FMA__
  if constexpr (N == 8) return bits<Words<N>>(_mm256_fmsub_ps(values, splat<Floats<N>>(65536.F), values * 65535.F));
#endif
  const auto word = bits<Words<N>>(values);
  return word + 0x7fff + (word >> 16 & 1);
}

template <int N>
struct OddFromSecond {
  static constexpr int of(int lane) { return lane + (lane & 1) * 2 * N; }
};

template <int N>
struct ZipHalves {
  static constexpr int of(int lane) { return lane / 2 + (lane & 1) * N; }
};

template <int N, bool Exact>
KT_INLINE Halves<2 * N> to_panel(Floats<N> even, Floats<N> odd) {
#ifdef __AVX512BF16__
  if constexpr (N == 16 && !Exact) {
    const auto even_then_odd = bits<Halves<2 * N>>(_mm512_cvtne2ps_pbh(odd, even));
    return shuffle<ZipHalves<N>>(even_then_odd, even_then_odd);
  }
#endif
  const Words<N> low = (Exact ? bits<Words<N>>(even) : round_upper_halves<N>(even)) >> 16;
  const Words<N> high = Exact ? bits<Words<N>>(odd) : round_upper_halves<N>(odd);
  if constexpr (kHasLookup<N>) {
    return shuffle<OddFromSecond<N>>(bits<Halves<2 * N>>(low), bits<Halves<2 * N>>(high));
  } else {
    return bits<Halves<2 * N>>(low | (high & 0xffff0000));
  }
}

// Lines of kPanel words in a block.
template <class Decoder>
constexpr Index kLinesOf = kPanel / (2 * Decoder::kPairs);

template <int N, class Decoder>
void decode_blocks(const CodedBlocks& coded, Bf16* panel, Prefetcher& prefetcher) {
  constexpr int kPairs = Decoder::kPairs;
  GroupWalk<N> walk(coded.records, Decoder::kUnit);
  const Group& group = walk.group();
  const bool one_scale = !coded.records.per_row;
  for (Index block = 0; block < coded.blocks.count; ++block) {
    const auto* words = reinterpret_cast<const std::uint32_t*>(coded.blocks.first + block * coded.blocks.stride);
    Pacer<kLinesOf<Decoder> * kPanel / N> pacer(prefetcher);
    // `pairs_of(codes, row)` gives a function from a pair's number to its vector of the panel.
    const auto sweep = [&](Index depth, const auto& pairs_of) KT_LAMBDA {
      for (; depth > 0; depth -= 2 * kPairs, words += kPanel, panel += 2 * kPairs * kPanel) {
        KT_UNROLL
        for (Index row = 0; row < kPanel; row += N) {
          pacer.fetch();
          const auto pair = pairs_of(read<Words<N>>(words + row), row);
          KT_UNROLL
          for (int i = 0; i < kPairs; ++i) write(panel + 2 * (i * kPanel + row), pair(i));
        }
      }
    };
    walk.for_each_stretch([&](Index depth) KT_LAMBDA {
      if constexpr (std::is_same_v<Decoder, Fp8Decoder<N>> && kHasLookup<N>) {
        if (one_scale && group.scales[0] >= kLeastScale) {
          const auto table = Fp8Table<N>::of(group.scales[0]);
          return sweep(depth, [&](Words<N> codes, Index) KT_LAMBDA {
            return [&table, codes](int i) KT_LAMBDA { return table.pairs(bits<Bytes<N>>(codes), i); };
          });
        }
      }
      sweep(depth, [&](Words<N> codes, Index row) KT_LAMBDA {
        return [decoder = Decoder::of(codes, group.zero_points + row), scale = load<N>(group.scales + row)](int i)
                   KT_LAMBDA {
                     const Pair<N> values = decoder.pair(i);
                     return to_panel<N, Decoder::kExact>(values.even * scale, values.odd * scale);
                   };
      });
    });
  }
}

template <int N>
void decode(const CodedBlocks& coded, Bf16* panel, Prefetcher& prefetcher) {
  with_decoder<N>(coded.code,
                  [&]<class Decoder>(Decoder*) KT_LAMBDA { decode_blocks<N, Decoder>(coded, panel, prefetcher); });
}

// Sums codes times activations over a stretch, for R rows and V vectors, and scales the sums into c.
template <int N, class Decoder, int R, int V, class Pacing>
KT_INLINE void multiply_stretch(const std::uint32_t* words, const Group& group, Index depth,
                                const CodedProduct& product, const float* a, Index column, Pacing& pacer) {
  constexpr int kPairs = Decoder::kPairs;
  Floats<N> sums[R][V] = {};
  for (; depth > 0; depth -= 2 * kPairs, words += kPanel, a += 2 * kPairs) {
    Decoder decoders[V];
    KT_UNROLL
    for (int v = 0; v < V; ++v) {
      pacer.fetch();
      decoders[v] = Decoder::of(read<Words<N>>(words + column + v * N), group.zero_points + column + v * N);
    }
    KT_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      KT_UNROLL
      for (int v = 0; v < V; ++v) {
        const Pair<N> values = decoders[v].pair(i);
        KT_UNROLL
        for (int r = 0; r < R; ++r) {
          sums[r][v] += values.even * a[r * product.a.stride + 2 * i];
          sums[r][v] += values.odd * a[r * product.a.stride + 2 * i + 1];
        }
      }
    }
  }
  KT_UNROLL
  for (int r = 0; r < R; ++r) {
    float* const c = static_cast<float*>(product.c.data) + r * product.c.stride + column;
    KT_UNROLL
    for (int v = 0; v < V; ++v) {
      store(c + v * N, load<N>(c + v * N) + sums[r][v] * load<N>(group.scales + column + v * N));
    }
  }
}

template <int N, class Decoder, int R>
void multiply_blocks(const CodedBlocks& coded, const CodedProduct& arguments, Prefetcher& prefetcher) {
  constexpr int kVectors = N == 16 ? 4 : 4 / R;
  const CodedProduct product = arguments;  // a copy, which the stores cannot alias
  GroupWalk<N> walk(coded.records, Decoder::kUnit);
  const auto* a = static_cast<const float*>(product.a.data);
  for (Index block = 0; block < coded.blocks.count; ++block) {
    const auto* words = reinterpret_cast<const std::uint32_t*>(coded.blocks.first + block * coded.blocks.stride);
    Pacer<kLinesOf<Decoder> * kPanel / N> pacer(prefetcher);
    walk.for_each_stretch([&](Index depth) KT_LAMBDA {
      _Pragma("GCC unroll 1") for (Index column = 0; column < kPanel; column += Index{kVectors} * N) {
        multiply_stretch<N, Decoder, R, kVectors>(words, walk.group(), depth, product, a, column, pacer);
      }
      a += depth;
      words += depth / (2 * Decoder::kPairs) * kPanel;
    });
  }
}

template <int N>
void multiply_codes(const CodedBlocks& coded, const CodedProduct& product, Prefetcher& prefetcher) {
  static_assert(kFewRows == 2);
  with_decoder<N>(coded.code, [&]<class Decoder>(Decoder*) KT_LAMBDA {
    (product.rows == 1 ? multiply_blocks<N, Decoder, 1> : multiply_blocks<N, Decoder, 2>)(coded, product, prefetcher);
  });
}

}  // namespace
}  // namespace kt::vector
