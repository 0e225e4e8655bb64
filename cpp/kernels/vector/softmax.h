// Attention's softmax and its indexer's scores, down the columns of a tile.
#pragma once

#include "kernels/dense.h"
#include "kernels/vector/exponential.h"
#include "kernels/vector/panel.h"

namespace kt::vector {
namespace {

// 2^t, for a weight that will be rounded to BF16. AVX-512 takes half the instructions, for a relative error of 1e-4.
template <int N>
KT_INLINE Floats<N> softmax_weight(Floats<N> t) {
#ifdef __AVX512F__
  if constexpr (N == 16) {
    const Floats<N> f = _mm512_reduce_ps(t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_maskz_scalef_ps(0xffff, 1 + f * (0.69511679F + f * (0.22764499F + f * 0.07706704F)), t);
  }
#endif
  return power_of_two(t);
}

// Two rows of a panel.
template <int N>
KT_INLINE Words<N> pair_rows(Floats<N> even, Floats<N> odd) {
#ifdef __AVX512BF16__
  if constexpr (N == 16) return convert_to_pairs(even, odd);
#endif
  return (bits<Words<N>>(even) + 0x8000) >> 16 | ((bits<Words<N>>(odd) + 0x8000) & 0xffff0000);
}

template <int N>
void mask_scores(float* scores, Range keys, const ScoreMask& mask) {
  const std::uint8_t* const present = mask.present;
  for (Index column = 0; column < kPanel; column += N) {
    const auto begin = read<Ints<N>>(mask.begin + column);
    const auto end = read<Ints<N>>(mask.end + column);
    float* at = scores + column;
    for (Index key = keys.begin; key < keys.end; ++key, at += kPanel) {
      const auto number = static_cast<std::int32_t>(present == nullptr || present[key] != 0 ? key : -1);
      const auto hidden = splat<Floats<N>>(-__builtin_inff());
      store(at, number < begin ? hidden : (number < end ? load<N>(at) : hidden));
    }
  }
}

template <int N>
void mask_scores_by_bits(float* scores, Index keys, const std::uint64_t* seen) {
  Words<N> bit_of_lane{};
  for (int lane = 0; lane < N; ++lane) bit_of_lane[lane] = 1U << lane;
  const auto hidden = splat<Floats<N>>(-__builtin_inff());
  for (Index key = 0; key < keys; ++key, scores += kPanel) {
    const std::uint64_t word = seen[key];
    KT_UNROLL
    for (Index column = 0; column < kPanel; column += N) {
      const Words<N> flags = bit_of_lane & static_cast<std::uint32_t>(word >> column);
      store(scores + column, flags == 0 ? hidden : load<N>(scores + column));
    }
  }
}

template <int N>
bool softmax_step(const SoftmaxStep& arguments) {
  // A maximum moves only when it is passed by this much, so that most steps rescale nothing.
  constexpr float kSlack = 4;
  constexpr int kTogether = 2;
  const SoftmaxStep step = arguments;  // a copy, which the stores cannot alias
  Floats<N> moved{};
  for (Index first = 0; first < kPanel; first += Index{kTogether} * N) {
    const float* const scores = step.scores + first;
    Floats<N> largest[kTogether][2];
    KT_UNROLL
    for (auto& pair : largest) pair[0] = pair[1] = splat<Floats<N>>(-__builtin_inff());
    for (Index key = 0; key < step.keys; key += 2) {
      KT_UNROLL
      for (Index i = 0; i < Index{2} * kTogether; ++i) {
        const Floats<N> score = load<N>(scores + (key + i % 2) * kPanel + i / 2 * N);
        largest[i / 2][i % 2] = score > largest[i / 2][i % 2] ? score : largest[i / 2][i % 2];
      }
    }
    Floats<N> maxima[kTogether];
    Floats<N> sums[kTogether];
    KT_UNROLL
    for (Index v = 0; v < kTogether; ++v) {
      const Index column = first + v * N;
      const Floats<N> before = load<N>(step.maxima + column);
      const Floats<N> found = (largest[v][0] > largest[v][1] ? largest[v][0] : largest[v][1]) * step.scale;
      maxima[v] = found > before + kSlack ? found : before;
      const Floats<N> factor = power_of_two(before - maxima[v]);
      moved += 1 - factor;
      sums[v] = load<N>(step.sums + column) * factor;
      store(step.maxima + column, maxima[v]);
      store(step.factors + column, factor);
    }
    for (Index key = 0; key < step.keys; key += 2) {
      KT_UNROLL
      for (Index v = 0; v < kTogether; ++v) {
        const Floats<N> even = softmax_weight<N>(load<N>(scores + key * kPanel + v * N) * step.scale - maxima[v]);
        const Floats<N> odd = softmax_weight<N>(load<N>(scores + (key + 1) * kPanel + v * N) * step.scale - maxima[v]);
        sums[v] += even + odd;
        put<N>(step.weights + key * kPanel + 2 * (first + v * N), pair_rows<N>(even, odd));
      }
    }
    KT_UNROLL
    for (Index v = 0; v < kTogether; ++v) store(step.sums + first + v * N, sums[v]);
  }
  return sum_lanes<N>(moved) != 0;
}

template <int N>
void softmax_gradient(const SoftmaxGradient& arguments) {
  const SoftmaxGradient io = arguments;
  with_type(io.weights.type, [&]<class T>(T) KT_LAMBDA {
    for (Index key = 0; key < io.keys; key += 2) {
      T* const weights = io.weights.row<T>(key);
      T* const grad_scores = io.grad_scores.row<T>(key);
#pragma GCC unroll 4
      for (Index column = 0; column < kPanel; column += N) {
        const Floats<N> log_sum = load<N>(io.log_sums + column);
        const Floats<N> delta = load<N>(io.deltas + column) * io.grad_scale;
        Floats<N> grads[2];
        KT_UNROLL
        for (Index i = 0; i < 2; ++i) {
          const Index at = (key + i) * kPanel + column;
          const Floats<N> weight = softmax_weight<N>(load<N>(io.scores + at) * io.scale - log_sum);
          grads[i] = weight * (load<N>(io.grad_weights + at) * io.grad_scale - delta);
          store_flushing(weights + i * io.weights.stride + column, weight);
          store_flushing(grad_scores + i * io.grad_scores.stride + column, grads[i]);
        }
        put<N>(io.grad_panel + key * kPanel + 2 * column, pair_rows<N>(grads[0], grads[1]));
      }
    }
  });
}

template <int N>
void scale_columns(float* tile, Index rows, const float* factors) {
  for (Index column = 0; column < kPanel; column += N) {
    const Floats<N> factor = load<N>(factors + column);
    for (float* at = tile + column; at < tile + rows * kPanel; at += kPanel) store(at, load<N>(at) * factor);
  }
}

template <int N>
void add_rectified(const float* tile, Index rows, const float* weights, float* totals) {
  Floats<N> sums[kPanel / N];
  KT_UNROLL
  for (Index v = 0; v < kPanel / N; ++v) sums[v] = load<N>(totals + v * N);
  for (Index row = 0; row < rows; ++row, tile += kPanel) {
    KT_UNROLL
    for (Index v = 0; v < kPanel / N; ++v) sums[v] += larger(load<N>(tile + v * N), Floats<N>{}) * weights[row];
  }
  KT_UNROLL
  for (Index v = 0; v < kPanel / N; ++v) store(totals + v * N, sums[v]);
}

}  // namespace
}  // namespace kt::vector
