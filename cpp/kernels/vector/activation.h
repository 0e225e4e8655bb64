// The activations and their derivatives.
#pragma once

#include "kernels/table.h"
#include "kernels/vector/exponential.h"

namespace kt::vector {
namespace {

using Kind = Activation::Kind;

template <class V>
struct Activated {
  V value;
  V by_gate;  // the two derivatives
  V by_up;
};

// Inputs are already clamped. Most gated activations are (u + c) * g * sigmoid(z(g)).
template <Kind K, class V>
KT_INLINE Activated<V> evaluate(V g, V u, const Activation& activation) {
  if constexpr (K == Kind::kRelu2) {
    const V positive = u < 0 ? V{} : u;
    return {positive * positive, V{}, 2 * positive};
  } else if constexpr (K == Kind::kSoftcapped) {
    const V tanh_g = hyperbolic_tangent(g * (1 / activation.limit));
    const V tanh_u = hyperbolic_tangent(u * (1 / activation.up_limit));
    const V s = sigmoid(g);
    const V gate = activation.limit * tanh_g * s;
    const V up = activation.up_limit * tanh_u;
    return {gate * up, up * ((1 - tanh_g * tanh_g) * s + gate * (1 - s)), gate * (1 - tanh_u * tanh_u)};
  } else {
    V z = g;
    V g_dz = g;  // g times the derivative of z
    if constexpr (K == Kind::kGeluTanh) {
      constexpr float kLinear = 1.59576912F;  // 2 sqrt(2 / pi)
      constexpr float kCubic = kLinear * 0.044715F;
      z = g * (kLinear + kCubic * g * g);
      g_dz = g * (kLinear + 3 * kCubic * g * g);
    } else if constexpr (K == Kind::kClampedSwish) {
      z = g_dz = activation.alpha * g;
      u += 1;
    }
    const V s = sigmoid(z);
    return {u * (g * s), u * s * (1 + g_dz * (1 - s)), g * s};
  }
}

template <Kind K>
constexpr bool kClamps = K == Kind::kClampedSilu || K == Kind::kClampedSwish;

// Sets what lies beyond `threshold` limits to `value` limits: above for the gate, on both sides for the up projection.
template <class V>
KT_INLINE void saturate(V& g, V& u, const Activation& activation, float threshold, float value) {
  g = g > threshold * activation.limit ? splat<V>(value * activation.limit) : g;
  u = u > threshold * activation.up_limit ? splat<V>(value * activation.up_limit) : u;
  u = u < -threshold * activation.up_limit ? splat<V>(-value * activation.up_limit) : u;
}

// A clamped element is saved as twice the limit. Rounded as it is, it could cross the limit and regain its gradient.
inline constexpr float kSavedWhenClamped = 2;
inline constexpr float kClampedAbove = 1.5;

template <Kind K, int N, class Operand>
KT_INLINE void activate_as(const Activation activation, const ActivationForward io) {
  constexpr bool kGated = K != Kind::kRelu2;
  for (Index row = 0; row < io.rows; ++row) {
    auto* hidden = io.hidden.row<Operand>(row);
    for (Index column = 0; column < kPanel; column += N) {
      Floats<N> g{};
      if constexpr (kGated) g = load<N>(io.gate + row * kPanel + column);
      Floats<N> u = load<N>(io.up + row * kPanel + column);
      if constexpr (kClamps<K>) saturate(g, u, activation, 1, kSavedWhenClamped);
      if (io.saved != nullptr) {
        Bf16* saved = io.saved + row * activation.saved_width() + column;
        if constexpr (kGated) store_flushing(saved, g);
        store_flushing(saved + (kGated ? kPanel : 0), u);
      }
      if constexpr (kClamps<K>) saturate(g, u, activation, 1, 1);
      store_flushing(hidden + column, evaluate<K>(g, u, activation).value);
    }
  }
}

template <Kind K, int N, class Operand>
KT_INLINE void activate_backward_as(const Activation activation, const ActivationBackward io) {
  using V = Floats<N>;
  constexpr bool kGated = K != Kind::kRelu2;
  for (Index row = 0; row < io.rows; ++row) {
    const Bf16* saved = io.saved + row * activation.saved_width();
    V dot{};
    for (Index column = 0; column < kPanel; column += N) {
      const V saved_g = kGated ? load<N>(saved + column) : V{};
      const V saved_u = load<N>(saved + (kGated ? kPanel : 0) + column);
      V g = saved_g;
      V u = saved_u;
      if constexpr (kClamps<K>) saturate(g, u, activation, kClampedAbove, 1);
      auto [hidden, by_gate, by_up] = evaluate<K>(g, u, activation);
      if constexpr (kClamps<K>) {
        by_gate = saved_g > kClampedAbove * activation.limit ? V{} : by_gate;
        by_up = saved_u > kClampedAbove * activation.up_limit ? V{} : by_up;
        by_up = saved_u < -kClampedAbove * activation.up_limit ? V{} : by_up;
      }
      V grad = load<N>(io.grad_base + row * kPanel + column);
      dot += hidden * grad;
      if (io.grad_lora != nullptr) grad += load<N>(io.grad_lora + row * kPanel + column);
      grad *= io.row_weights[row];
      store_flushing(io.hidden.row<Operand>(row) + column, hidden);
      if constexpr (kGated) store_flushing(io.grad_gate.row<Operand>(row) + column, grad * by_gate);
      store_flushing(io.grad_up.row<Operand>(row) + column, grad * by_up);
    }
    io.dots[row] = sum_lanes<N>(dot);
  }
}

template <int N, class Operand>
void activate(const Activation& activation, const ActivationForward& io) {
  with_constant<0, Activation::kKinds - 1>(static_cast<int>(activation.kind), [&]<int K>(Lanes<K>) KT_LAMBDA {
    activate_as<Kind{K}, N, Operand>(activation, io);
  });
}

template <int N, class Operand>
void activate_backward(const Activation& activation, const ActivationBackward& io) {
  with_constant<0, Activation::kKinds - 1>(static_cast<int>(activation.kind), [&]<int K>(Lanes<K>) KT_LAMBDA {
    activate_backward_as<Kind{K}, N, Operand>(activation, io);
  });
}

}  // namespace
}  // namespace kt::vector
