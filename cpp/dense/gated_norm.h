#pragma once

#include <cmath>

#include "dense/scan_workspace.h"

namespace kt::scan {

// The RMS norm of a value head's outputs, times its weight and a gate, a chunk of tokens at a time. Without a weight
// there is no norm, and only the gate.
class GatedNorm {
 public:
  GatedNorm(const Toolkit& kit, Gate gate, float epsilon)
      : kit_(kit), gate_(gate), norm_{std::sqrt(static_cast<float>(width_)), epsilon * static_cast<float>(width_)} {}

  void start(Rows weight) {
    normalises_ = weight.data != nullptr;
    kit_.read_or_clear(weight, weight_);
    kit_.clear(grad_weight_);
  }

  // Where the rule's output goes before either call below.
  Block input(Index tokens) const { return values_.down(0, tokens); }

  void forward(Index tokens, Rows gate, Rows output) {
    const Block values = input(tokens);
    const Block gates = gates_.down(0, tokens);
    kit_.read(gate, gates);
    kit_.activate(gate_, gates, {});
    if (normalises_) {
      norm_.forward(kit_, values, values, factors_);
      kit_.times(values, weight_.repeated(tokens), values, false);
    }
    kit_.times(values, gates, values, false);
    kit_.write(values, output);
  }

  void backward(Rows gate, Rows grad_output, Rows grad_gate, const Block& grad_input, bool trains_weight) {
    const Index tokens = grad_input.rows;
    const Block values = input(tokens);
    const Block gates = gates_.down(0, tokens);
    const Block derivatives = derivatives_.down(0, tokens);
    kit_.read(gate, gates);
    kit_.read(grad_output, grad_input);
    kit_.activate(gate_, gates, derivatives);
    if (normalises_) norm_.forward(kit_, values, values, factors_);

    kit_.times(derivatives, grad_input, derivatives, false);
    kit_.times(derivatives, values, derivatives, false);
    if (normalises_) kit_.times(derivatives, weight_.repeated(tokens), derivatives, false);
    kit_.write(derivatives, grad_gate);

    kit_.times(grad_input, gates, grad_input, false);
    if (!normalises_) return;
    if (trains_weight) kit_.times(grad_input, values, grad_weight_.repeated(tokens), true);
    kit_.times(grad_input, weight_.repeated(tokens), grad_input, false);
    norm_.backward(kit_, values, factors_, grad_input, grad_input);
  }

  // Summed since `start`, or since the caller cleared it.
  const Block& grad_weight() const { return grad_weight_; }

 private:
  const Toolkit& kit_;
  Index width_ = kit_.shape().value;
  Gate gate_;
  RowNorm norm_;
  bool normalises_ = true;
  PerToken factors_{};
  Block weight_ = kit_.block(1, width_);
  Block grad_weight_ = kit_.block(1, width_);
  Block values_ = kit_.block(kChunk, width_);
  Block gates_ = kit_.block(kChunk, width_);
  Block derivatives_ = kit_.block(kChunk, width_);
};

}  // namespace kt::scan
