#pragma once

#include <array>

#include "dense/delta_workspace.h"

namespace kt::delta {

// One key head's channels of a caller's tensor: the query's, the key's and the values'.
using Channels = std::array<Rows, 3>;

// The causal depthwise convolution and its SiLU, for one key head of one sequence, a chunk of tokens at a time.
class Convolution {
 public:
  Convolution(const Toolkit& toolkit, const HeadShape& shape, Arena& arena);

  // `history` has the taps - 1 tokens before the first. Without data they are zeros.
  void start(const Channels& input, const Channels& history, const Channels& taps);

  // Unless it is empty, `derivatives` gets those of the SiLU.
  void forward(Range tokens, const Block& output, const Block& derivatives) const;

  // Chunks must come from the last to the first, since each passes gradients on to the tokens before it.
  void backward(Range tokens, const Block& grad_output, const Block& derivatives, const Channels& grad_input,
                bool trains_taps) const;

  // After the first chunk's backward. Either may have no data.
  void finish_backward(const Channels& grad_history, const Channels& grad_taps) const;

 private:
  Index reach() const { return shape_.taps - 1; }
  Block part(const Block& block, std::size_t index) const;
  void gather(const Channels& from, Index first_row, const Block& to) const;
  void scatter(const Block& from, const Channels& to, Index first_row) const;
  // The inputs that `tokens` see.
  Block window(Range tokens) const;

  const Toolkit& kit_;
  HeadShape shape_;
  Channels input_{};
  Channels history_{};
  Block taps_;
  Block window_;
  Block grad_taps_;
  Block grad_sums_;  // a chunk's, between `reach` rows of zeros
  Block carried_;    // what later chunks add to the gradients of the `reach` tokens before them
};

}  // namespace kt::delta
