// Kernels that work along one token's row: norms, rotary embedding and the loss.
#pragma once

#include "kernels/dense.h"
#include "kernels/vector/exponential.h"

namespace kt::vector {
namespace {

// The sum of `term(Lanes<n>, column)` over the columns.
template <int N, class Term>
KT_INLINE float sum_over(Index columns, const Term& term) {
  constexpr Index kStep = Index{2} * N;
  Floats<N> sums[2] = {};
  Index column = 0;
  for (; column + kStep <= columns; column += kStep) {
    sums[0] += term(Lanes<N>(), column);
    sums[1] += term(Lanes<N>(), column + N);
  }
  float sum = sum_lanes<N>(sums[0] + sums[1]);
  cover<N>({column, columns}, [&]<int L>(Lanes<L> lanes, Index at) KT_LAMBDA { sum += sum_lanes<L>(term(lanes, at)); });
  return sum;
}

template <int N, class T>
KT_INLINE float dot(const T* a, const T* b, Index columns) {
  return sum_over<N>(columns, [=]<int L>(Lanes<L>, Index i) KT_LAMBDA { return load<L>(a + i) * load<L>(b + i); });
}

template <int N>
void dot_rows(Rows a, Rows b, Index rows, Index columns, float* dots) {
  for (Index row = 0; row < rows; ++row) dots[row] = dot<N>(a.row<Bf16>(row), b.row<Bf16>(row), columns);
}

template <int N>
void normalise(const Normalising& arguments) {
  const Normalising io = arguments;  // a copy, which the stores cannot alias
  const float* const weights = io.weights;
  const float share = 1 / static_cast<float>(io.columns);
  with_type(io.x.type, [&]<class T>(T) KT_LAMBDA {
    for (Index row = 0; row < io.rows; ++row) {
      const T* x = io.x.row<T>(row);
      T* result = io.result.row<T>(row);
      const float scale = 1 / __builtin_sqrtf(dot<N>(x, x, io.columns) * share + io.epsilon);
      if (io.grad_y.data == nullptr) {
        cover<N>({0, io.columns}, [=]<int L>(Lanes<L>, Index i) KT_LAMBDA {
          store_flushing(result + i, load<L>(x + i) * scale * load<L>(weights + i));
        });
        continue;
      }
      const T* grad = io.grad_y.row<T>(row);
      const auto weighted = [=]<int L>(Lanes<L>, Index i)
                                KT_LAMBDA { return load<L>(grad + i) * load<L>(weights + i); };
      const float along = sum_over<N>(io.columns, [=]<int L>(Lanes<L> lanes, Index i)
                                                      KT_LAMBDA { return weighted(lanes, i) * load<L>(x + i); }) *
                          scale * scale * share;
      cover<N>({0, io.columns}, [=]<int L>(Lanes<L> lanes, Index i) KT_LAMBDA {
        store_flushing(result + i, (weighted(lanes, i) - load<L>(x + i) * along) * scale);
      });
    }
  });
}

template <int N>
void rotate(const Rotating& arguments) {
  const Rotating io = arguments;
  with_type(io.from.type, [&]<class T>(T) KT_LAMBDA {
    for (Index row = 0; row < io.rows; ++row) {
      const T* from = io.from.row<T>(row);
      T* to = io.to.row<T>(row);
      cover<N>({0, io.pairs}, [=]<int L>(Lanes<L>, Index i) KT_LAMBDA {
        const Floats<L> low = load<L>(from + (io.from_interleaved ? 2 * i : i));
        const Floats<L> high = load<L>(from + (io.from_interleaved ? 2 * i + L : io.pairs + i));
        const Floats<L> a = io.from_interleaved ? shuffle<every_other<0>>(low, high) : low;
        const Floats<L> b = io.from_interleaved ? shuffle<every_other<1>>(low, high) : high;
        const Floats<L> first = a * load<L>(io.cosines + i) - b * load<L>(io.sines + i);
        const Floats<L> second = b * load<L>(io.cosines + i) + a * load<L>(io.sines + i);
        if (io.to_interleaved && L > 1) {
          store_flushing(to + 2 * i, shuffle<zipped<L, false>>(first, second));
          store_flushing(to + 2 * i + L, shuffle<zipped<L, true>>(first, second));
        } else {
          store_flushing(to + (io.to_interleaved ? 2 * i : i), first);
          store_flushing(to + (io.to_interleaved ? 2 * i + 1 : io.pairs + i), second);
        }
      });
      const Index rest = io.columns - 2 * io.pairs;
      if (rest > 0) __builtin_memcpy(to + 2 * io.pairs, from + 2 * io.pairs, rest * sizeof(T));
    }
  });
}

template <int N, class T>
KT_INLINE Index first_largest(const T* values, Index count) {
  constexpr Index kRun = 512;
  float best = -__builtin_inff();
  Index best_run = 0;
  for (Index first = 0; first < count; first += kRun) {
    auto most = splat<Floats<N>>(best);
    cover<N>({first, lesser(first + kRun, count)}, [&]<int L>(Lanes<L>, Index i) KT_LAMBDA {
      if constexpr (L == N) {
        most = load<N>(values + i) > most ? load<N>(values + i) : most;
      } else {
        for (int lane = 0; lane < L; ++lane)
          most[0] = load<L>(values + i)[lane] > most[0] ? load<L>(values + i)[lane] : most[0];
      }
    });
    for (int lane = 0; lane < N; ++lane) {
      best_run = most[lane] > best ? first : best_run;
      best = most[lane] > best ? most[lane] : best;
    }
  }
  while (best_run + 1 < count && load<1>(values + best_run)[0] != best) ++best_run;
  return best_run;
}

template <int N, bool Capped, class T>
KT_INLINE Score score_row(const Scoring& io, T* logits) {
  constexpr Index kRun = 4096;  // summed by itself, so that small terms are not lost
  constexpr float kLn2 = 0.69314718F;
  const auto squashed = [=]<int L>(Lanes<L>, Index i) KT_LAMBDA {
    const Floats<L> scaled = load<L>(logits + i) * io.scale;
    return Capped ? hyperbolic_tangent(scaled) : scaled;
  };
  const float outer = Capped ? io.cap : 1;
  const Index best = first_largest<N>(logits, io.columns);
  const float largest = squashed(Lanes<1>(), best)[0];
  const auto exponent = [=](auto value) KT_LAMBDA { return (value - largest) * (outer * kLog2E); };

  float sum = 0;
  float moment = 0;
  float total = 0;
  for (Index first = 0; first < io.columns; first += kRun) {
    const Index count = lesser(kRun, io.columns - first);
    Floats<N> moments{};
    sum += sum_over<N>(count, [&]<int L>(Lanes<L> lanes, Index i) KT_LAMBDA {
      const Floats<L> t = exponent(squashed(lanes, first + i));
      const Floats<L> term = power_of_two(t);
      const Floats<L> weighted = term > 0 ? term * t : Floats<L>{};
      if constexpr (L == N) {
        moments += weighted;
      } else {
        moment += sum_lanes<L>(weighted);
      }
      return term;
    });
    moment += sum_lanes<N>(moments);
    total += sum_over<N>(count, [=](auto lanes, Index i) KT_LAMBDA { return squashed(lanes, first + i); });
  }
  const float log_sum = __builtin_logf(sum);
  const Floats<1> at_label = squashed(Lanes<1>(), io.label);
  const Score score{(at_label[0] - largest) * outer - log_sum, log_sum - moment / sum * kLn2,
                    total * outer / static_cast<float>(io.columns), best};
  if (!io.differentiates) return score;

  const auto gradient = [=](auto value, float target) KT_LAMBDA {
    const auto error = (target - power_of_two(exponent(value)) * (1 / sum)) * (io.weight * io.scale * outer);
    return Capped ? error * (1 - value * value) : error;
  };
  cover<N>({0, io.columns},
           [=](auto lanes, Index i) KT_LAMBDA { store_flushing(logits + i, gradient(squashed(lanes, i), 0)); });
  store(logits + io.label, gradient(at_label, 1));
  return score;
}

template <int N>
Score score(const Scoring& arguments) {
  const Scoring io = arguments;
  return with_type(io.logits.type, [&]<class T>(T) KT_LAMBDA {
    T* logits = io.logits.row<T>(0);
    return io.cap != 0 ? score_row<N, true>(io, logits) : score_row<N, false>(io, logits);
  });
}

}  // namespace
}  // namespace kt::vector
