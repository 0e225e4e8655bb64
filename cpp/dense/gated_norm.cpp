#include "dense/gated_norm.h"

#include <cmath>

namespace kt::delta {

GatedNorm::GatedNorm(const Toolkit& toolkit, Index width, Gate gate, float epsilon, Arena& arena)
    : kit_(toolkit),
      gate_(gate),
      norm_{std::sqrt(static_cast<float>(width)), epsilon * static_cast<float>(width)},
      weight_(arena.block(1, width)),
      grad_weight_(arena.block(1, width)),
      values_(arena.block(kChunk, width)),
      gates_(arena.block(kChunk, width)),
      derivatives_(arena.block(kChunk, width)) {}

void GatedNorm::start(Rows weight) const {
  kit_.read(weight, weight_);
  kit_.clear(grad_weight_);
}

void GatedNorm::forward(Index tokens, Rows gate, Rows output) {
  const Block values = input(tokens);
  const Block gates = gates_.down(0, tokens);
  kit_.read(gate, gates);
  kit_.activate(gate_, gates, {});
  norm_.forward(kit_, values, values, factors_);
  kit_.times(values, weight_.repeated(tokens), values, false);
  kit_.times(values, gates, values, false);
  kit_.write(values, output);
}

void GatedNorm::backward(Rows gate, Rows grad_output, Rows grad_gate, const Block& grad_input, bool trains_weight) {
  const Index tokens = grad_input.rows;
  const Block values = input(tokens);
  const Block gates = gates_.down(0, tokens);
  const Block derivatives = derivatives_.down(0, tokens);
  kit_.read(gate, gates);
  kit_.read(grad_output, grad_input);
  kit_.activate(gate_, gates, derivatives);
  norm_.forward(kit_, values, values, factors_);

  kit_.times(derivatives, grad_input, derivatives, false);
  kit_.times(derivatives, values, derivatives, false);
  kit_.times(derivatives, weight_.repeated(tokens), derivatives, false);
  kit_.write(derivatives, grad_gate);

  kit_.times(grad_input, gates, grad_input, false);
  if (trains_weight) kit_.times(grad_input, values, grad_weight_.repeated(tokens), true);
  kit_.times(grad_input, weight_.repeated(tokens), grad_input, false);
  norm_.backward(kit_, values, factors_, grad_input, grad_input);
}

}  // namespace kt::delta
