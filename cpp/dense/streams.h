// Hyper-connections, with which a token has several residual streams. Streams are BF16, [tokens, streams, width], with
// a unit stride in their last dimension.
#pragma once

#include "kernels/table.h"
#include "runtime/runtime.h"

namespace kt {

inline constexpr Index kMaxStreams = 16;
inline constexpr Index kMaxSinkhornSteps = 256;

// `weights` is FP32 [tokens, streams of the result, streams]. Without them, the streams are taken as they are.
struct WeightedStreams {
  View weights{};
  View streams{};
};

// For each token, the sum of weights x streams over both terms. The second may be empty.
void mix_streams(Runtime& runtime, const Kernels& kernels, const WeightedStreams& first, const WeightedStreams& second,
                 const View& result);

// For each token, every stream of `a` times every stream of `b`, into FP32 [tokens, those of a, those of b].
void dot_streams(Runtime& runtime, const Kernels& kernels, const View& a, const View& b, const View& dots);

// `mean` is [tokens, width]: the mean of sigmoid(gates) x streams over the streams. With room for the two gradients,
// `mean` holds its own gradient instead, and is read.
void gated_mean(Runtime& runtime, const Kernels& kernels, const View& streams, const View& gates, const View& mean,
                const View& grad_streams, const View& grad_gates);

// Divides the columns of each matrix by their sums plus `epsilon`, then its rows, and so on for `steps` steps. Tensors
// are FP32 [tokens, streams, streams], and the matrices positive. With `grad_y`, the result is their gradient.
void sinkhorn(Runtime& runtime, const View& matrices, Index steps, float epsilon, const View& grad_y,
              const View& result);

}  // namespace kt
