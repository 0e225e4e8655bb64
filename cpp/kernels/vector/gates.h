// Kernels that weigh BF16 rows, element by element: a dense MLP's activation, hyper-connections and pooled keys.
#pragma once

#include "kernels/dense.h"
#include "kernels/vector/activation.h"

namespace kt::vector {
namespace {

KT_INLINE Bf16* bf16_at(const Rows& rows, Index row, Index column) {
  return static_cast<Bf16*>(rows.data) + row * rows.stride + column;
}

template <int N>
void swiglu(const Swiglu& arguments) {
  const Swiglu io = arguments;  // a copy, which the stores cannot alias
  const Activation activation{.limit = io.limit};
  const auto activated = [=]<int L>(Lanes<L>, Index i) KT_LAMBDA {
    Floats<L> gate = load<L>(io.gate + i);
    Floats<L> up = load<L>(io.up + i);
    saturate(gate, up, activation, 1, 1);
    return evaluate<Kind::kSilu>(gate, up, activation);
  };
  if (io.grad_gate == nullptr) {
    return cover<N>({0, io.columns},
                    [=](auto lanes, Index i) KT_LAMBDA { store_flushing(io.hidden + i, activated(lanes, i).value); });
  }
  cover<N>({0, io.columns}, [=]<int L>(Lanes<L> lanes, Index i) KT_LAMBDA {
    const auto of = activated(lanes, i);
    const Floats<L> grad = load<L>(io.hidden + i);
    const Floats<L> up = load<L>(io.up + i);
    store_flushing(io.grad_gate + i, load<L>(io.gate + i) > io.limit ? Floats<L>{} : grad * of.by_gate);
    store_flushing(io.grad_up + i, (up < 0 ? -up : up) > io.limit ? Floats<L>{} : grad * of.by_up);
  });
}

template <int N>
void mix_rows(const Mixing& arguments) {
  const Mixing io = arguments;
  const auto mix = [&]<int L, int Count>(Lanes<L>, Lanes<Count>, Index column) KT_LAMBDA {
    for (Index row = 0; row < io.rows; ++row) {
      Floats<L> sums[Count] = {};
      for (const MixedRows& term : io.terms) {
        const bool is_added = term.weights == nullptr;
        for (Index i = 0; i < (is_added ? lesser(term.count, 1) : term.count); ++i) {
          const Bf16* from = bf16_at(term.rows, is_added ? row : i, column);
          const float weight = is_added ? 1 : term.weights[row * term.count + i];
          KT_UNROLL
          for (Index v = 0; v < Count; ++v) sums[v] += load<L>(from + v * L) * weight;
        }
      }
      KT_UNROLL
      for (Index v = 0; v < Count; ++v) store_flushing(bf16_at(io.result, row, column + v * L), sums[v]);
    }
  };
  constexpr int kTogether = 8;
  Range rest{0, io.columns};
  for (; rest.size() >= Index{kTogether} * N; rest.begin += Index{kTogether} * N)
    mix(Lanes<N>(), Lanes<kTogether>(), rest.begin);
  cover<N>(rest, [&](auto lanes, Index column) KT_LAMBDA { mix(lanes, Lanes<1>(), column); });
}

template <int N>
void gated_mean(const GatedMean& arguments) {
  const GatedMean io = arguments;
  const float share = 1 / static_cast<float>(io.rows);
  if (io.grad_values.data == nullptr) {
    return cover<N>({0, io.columns}, [=]<int L>(Lanes<L>, Index i) KT_LAMBDA {
      Floats<L> sum{};
      for (Index row = 0; row < io.rows; ++row)
        sum += load<L>(bf16_at(io.values, row, i)) * sigmoid(load<L>(bf16_at(io.gates, row, i)));
      store_flushing(io.mean + i, sum * share);
    });
  }
  for (Index row = 0; row < io.rows; ++row) {
    cover<N>({0, io.columns}, [=]<int L>(Lanes<L>, Index i) KT_LAMBDA {
      const Floats<L> gate = sigmoid(load<L>(bf16_at(io.gates, row, i)));
      const Floats<L> grad = load<L>(io.mean + i) * share * gate;
      store_flushing(bf16_at(io.grad_gates, row, i), grad * load<L>(bf16_at(io.values, row, i)) * (1 - gate));
      store_flushing(bf16_at(io.grad_values, row, i), grad);
    });
  }
}

template <int N>
void pool_rows(const Pooling& arguments) {
  const Pooling io = arguments;
  cover<N>({0, io.columns}, [&]<int L>(Lanes<L>, Index column) KT_LAMBDA {
    using V = Floats<L>;
    const auto for_each_row = [&](const auto& body) KT_LAMBDA {
      for (Index number = 0; number < io.count; ++number) {
        const PooledRows& part = io.parts[number];
        for (Index row = 0; row < io.rows; ++row) {
          const V gate = load<L>(bf16_at(part.gates, row, column)) + load<L>(part.bias.row<float>(row) + column);
          body(part, row, gate, load<L>(bf16_at(part.values, row, column)));
        }
      }
    };
    V most = splat<V>(-__builtin_inff());
    for_each_row([&](const PooledRows&, Index, V gate, V) KT_LAMBDA { most = gate > most ? gate : most; });
    V sum{};
    V pooled{};
    for_each_row([&](const PooledRows&, Index, V gate, V value) KT_LAMBDA {
      const V weight = power_of_two((gate - most) * kLog2E);
      sum += weight;
      pooled += weight * value;
    });
    pooled /= sum;
    if (io.parts[0].grad_values.data == nullptr) return store_flushing(io.pooled + column, pooled);
    const V share = load<L>(io.pooled + column) / sum;
    for_each_row([&](const PooledRows& part, Index row, V gate, V value) KT_LAMBDA {
      const V grad = power_of_two((gate - most) * kLog2E) * share;
      store_flushing(bf16_at(part.grad_values, row, column), grad);
      store_flushing(bf16_at(part.grad_gates, row, column), grad * (value - pooled));
    });
  });
}

}  // namespace
}  // namespace kt::vector
