// A linear layer with its LoRA: y = x Wt + bias + scale drop(x) At Bt.
#pragma once

#include "quant/matrix.h"
#include "runtime/runtime.h"

namespace kt {

// Tensors are BF16 or FP32, with a unit stride along their rows. Products round the weights to BF16.
struct Linear {
  Matrix weights;
  View bias{};
  View a{};  // [rank, in]
  View b{};  // [out, rank]
  float scale = 1;
  float dropout = 0;
  std::uint64_t seed = 0;
};

// Those that are given are written.
struct LinearGradients {
  View x{};
  View a{};
  View b{};
  View weights{};
  bool adds_to_weights = false;
};

// Throws unless `matrix` is one that a Linear can use in place.
Matrix plain_weights(const View& matrix);

// With an adapter, `projected` is FP32 [rows, rank]: forward writes it, and backward reads it.
void linear_forward(Runtime& runtime, const Kernels& kernels, const Linear& linear, const View& x,
                    const View& projected, const View& y);
// `x` is needed for the gradients of A and of the weights.
void linear_backward(Runtime& runtime, const Kernels& kernels, const Linear& linear, const View& x,
                     const View& projected, const View& grad_y, const LinearGradients& gradients);

}  // namespace kt
