#pragma once

#include "base/random.h"
#include "kernels/adamw.h"
#include "kernels/vector/rows.h"

namespace kt::vector {
namespace {

template <int N>
KT_INLINE Floats<N> square_root(Floats<N> values) {
#ifdef __AVX512F__
  if constexpr (N == 16) return _mm512_maskz_sqrt_ps(0xffff, values);
#endif
#ifdef __AVX2__
  if constexpr (N == 8) return _mm256_sqrt_ps(values);
#endif
  for (int lane = 0; lane < N; ++lane) values[lane] = __builtin_sqrtf(values[lane]);
  return values;
}

// A step's size needs only a few digits, and a division would wait for the unit that takes the roots.
template <int N>
KT_INLINE Floats<N> rough_quotient(Floats<N> dividend, Floats<N> divisor) {
#ifdef __AVX512F__
  if constexpr (N == 16) return dividend * _mm512_maskz_rcp14_ps(0xffff, divisor);
#endif
  return dividend / divisor;
}

// Adding random bits below a float's last kept one, and cutting them off, rounds it up or down without a bias.
template <int N>
KT_INLINE void store_at_random(Bf16* to, Floats<N> values, Words<N> random) {
  const auto word = bits<Words<N>>(values);
  // NOLINTNEXTLINE(misc-redundant-expression): false for a NaN
  write(to, narrow<N>((values == values ? word + (random & 0xffff) : word) >> 16));
}

template <int N>
KT_INLINE void store_at_random(float* to, Floats<N> values, Words<N> /*random*/) {
  write(to, values);
}

template <class T>
struct AdamWBlock {
  T* weights;
  const T* gradients;
  std::uint16_t* codes;
  std::uint8_t* exponents;
  Index count;  // a multiple of the lanes
  std::uint32_t key;
};

template <int N, class T>
KT_INLINE void adamw_block(const AdamWFactors& factors, const AdamWBlock<T>& block) {
  constexpr std::uint32_t kSign = 0x80000000;
  constexpr int kExponentShift = 23;
  constexpr std::uint32_t kTopBinade = 15;
  constexpr Index kAhead = 4 * kMomentBlock;
  Words<N> roots[kMomentBlock / N];
  Words<N> means[kMomentBlock / N];
  Words<N> top_root{};
  Words<N> top_mean{};

  auto root_base = splat<Words<N>>(std::uint32_t{block.exponents[0]} << kExponentShift);
  auto mean_base = splat<Words<N>>(std::uint32_t{block.exponents[1]} << kExponentShift);
  // Each lane starts at random in every block and step. From there, even strides are as unbiased as fresh numbers.
  Words<N> random = hash_columns<N>(block.key, 0);
  for (Index i = 0; i < block.count; i += N, random += 0x9e3779b9) {
    prefetch_to_l2(block.weights + i + kAhead);
    prefetch_to_l2(block.gradients + i + kAhead);
    prefetch_to_l2(block.codes + i + kAhead);
    const Words<N> code = widen<N>(read<Shorts<N>>(block.codes + i));
    const Words<N> signed_mean = (((code & 0xfe00) << 11) + mean_base) | (code << 23 & kSign);
    auto mean = bits<Floats<N>>(code >= 0x200 ? signed_mean : Words<N>{});
    auto root = bits<Floats<N>>(((code & 0xff) << 19) + root_base);

    const Floats<N> gradient = load<N>(block.gradients + i);
    mean = mean * factors.beta1 + gradient * factors.rest1;
    root = square_root<N>(root * factors.beta2 * root + gradient * factors.rest2 * gradient);
    const Floats<N> change = rough_quotient<N>(mean * factors.rate, root * factors.root_correction + factors.epsilon);

    store_at_random<N>(block.weights + i, load<N>(block.weights + i) * factors.decay - change, random);
    roots[i / N] = (bits<Words<N>>(root) + (random >> 13)) & ~kSign;
    means[i / N] = bits<Words<N>>(mean) + (random >> 4 & 0xfffff);
    top_root = larger(top_root, roots[i / N]);
    top_mean = larger(top_mean, means[i / N] & ~kSign);
  }

  const auto exponent_for = [](Words<N> top) KT_LAMBDA {
    return larger(greatest_lane<N, std::uint32_t>(top) >> kExponentShift, kTopBinade) - kTopBinade;
  };
  const std::uint32_t root_exponent = block.exponents[0] = static_cast<std::uint8_t>(exponent_for(top_root));
  const std::uint32_t mean_exponent = block.exponents[1] = static_cast<std::uint8_t>(exponent_for(top_mean));
  root_base = splat<Words<N>>(root_exponent << kExponentShift);
  mean_base = splat<Words<N>>(mean_exponent << kExponentShift);
  for (Index i = 0; i < block.count; i += N) {
    const Words<N> root = larger(roots[i / N], root_base) - root_base;
    const Words<N> mean = larger(means[i / N] & ~kSign, mean_base) - mean_base;
    write(block.codes + i, narrow<N>(root >> 19 | (mean >> 11 & 0xfe00) | (means[i / N] >> 23 & 0x100)));
  }
}

// A block that ends within a vector goes through a copy. Its padding has the smallest moments, and so sets no exponent.
template <int N, class T>
[[gnu::noinline]] void adamw_ragged_block(const AdamWFactors& factors, const AdamWBlock<T>& block) {
  T weights[kMomentBlock] = {};
  T gradients[kMomentBlock] = {};
  std::uint16_t codes[kMomentBlock] = {};
  __builtin_memcpy(weights, block.weights, block.count * sizeof(T));
  __builtin_memcpy(gradients, block.gradients, block.count * sizeof(T));
  __builtin_memcpy(codes, block.codes, block.count * sizeof(std::uint16_t));
  adamw_block<N, T>(factors, {weights, gradients, codes, block.exponents, round_up(block.count, N), block.key});
  __builtin_memcpy(block.weights, weights, block.count * sizeof(T));
  __builtin_memcpy(block.codes, codes, block.count * sizeof(std::uint16_t));
}

template <int N>
void adamw(const AdamWFactors& given, const AdamWRun& run) {
  const AdamWFactors factors = given;  // a copy, which the stores cannot alias
  with_type(run.type, [&]<class T>(T) KT_LAMBDA {
    for (Index first = 0, number = 0; first < run.count; first += kMomentBlock, ++number) {
      const AdamWBlock<T> block{static_cast<T*>(run.weights) + first,
                                static_cast<const T*>(run.gradients) + first,
                                run.codes + first,
                                run.exponents + 2 * number,
                                lesser(kMomentBlock, run.count - first),
                                static_cast<std::uint32_t>(random_at(factors.key, run.first_block + number) >> 32)};
      if (block.count % N == 0) {
        adamw_block<N>(factors, block);
      } else {
        adamw_ragged_block<N>(factors, block);
      }
    }
  });
}

}  // namespace
}  // namespace kt::vector
