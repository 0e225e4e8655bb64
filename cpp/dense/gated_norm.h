#pragma once

#include "dense/delta_chunk.h"

namespace kt::delta {

// The RMS norm of a value head's outputs, times its weight and a gate, a chunk of tokens at a time.
class GatedNorm {
 public:
  GatedNorm(const Toolkit& toolkit, Index width, Gate gate, float epsilon, Arena& arena);

  void start(Rows weight) const;

  // Where the rule's output goes before either call below.
  Block input(Index tokens) const { return values_.down(0, tokens); }

  void forward(Index tokens, Rows gate, Rows output);
  void backward(Rows gate, Rows grad_output, Rows grad_gate, const Block& grad_input, bool trains_weight);

  // Summed since `start`.
  const Block& grad_weight() const { return grad_weight_; }

 private:
  const Toolkit& kit_;
  Gate gate_;
  RowNorm norm_;
  PerToken factors_{};
  Block weight_;
  Block grad_weight_;
  Block values_;
  Block gates_;
  Block derivatives_;
};

}  // namespace kt::delta
