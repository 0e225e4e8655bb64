// Layers that take each token by itself. Tensors are BF16 or FP32, with a unit stride in their last dimension.
#pragma once

#include "kernels/table.h"
#include "runtime/runtime.h"

namespace kt {

// Tasks of a few tokens each, which are large enough to be worth a thread.
Queues token_tasks(Index tokens, Index values_per_token);

// The RMS norm of each row of `x`, [tokens, heads, width], times `offset + weights`. With `grad_y`, the result is the
// gradient of `x`.
struct RmsNorm {
  View weights;  // [width], or [heads x width] if each head has its own
  float offset;
  float epsilon;
};
void rms_norm(Runtime& runtime, const Kernels& kernels, const RmsNorm& norm, const View& x, const View& grad_y,
              const View& result);

// What kernels/dense.h calls Swiglu, for BF16 [tokens, width]. With room for the two gradients, `hidden` holds its own
// gradient instead, and is read.
void swiglu(Runtime& runtime, const Kernels& kernels, const View& gate, const View& up, float limit, const View& hidden,
            const View& grad_gate, const View& grad_up);

// Rotary embedding of `from`, [tokens, heads, width]. `inverse` undoes it, which is also its backward.
struct Rotation {
  View cosines;  // [positions, pairs]; the tokens go through the positions again and again
  View sines;
  bool interleaved;  // whether a pair's columns are neighbours before the rotation. After it they never are.
  bool inverse;
  bool trailing = false;  // the pairs are the last columns, and stay as interleaved as they are
};
void rotate(Runtime& runtime, const Kernels& kernels, const Rotation& rotation, const View& from, const View& to);

// For each row of `logits`, what kernels/dense.h calls a Score. With `weights`, the rows become their gradients.
struct Scores {
  View log_probabilities;  // FP32, as are the next two
  View entropies;
  View mean_logits;
  View best;  // int64
};
void score_tokens(Runtime& runtime, const Kernels& kernels, const View& logits, const View& labels, float scale,
                  float cap, const View& weights, const Scores& scores);

}  // namespace kt
