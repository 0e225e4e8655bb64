// From a chunk's queries and keys to the readers, writers and overlaps that `scan_rule.h` takes, and back.
//
// Mamba-2 takes them as they are, and the delta rule normalises them. KDA also has an alpha for each channel of the
// keys, which cannot be taken out of their products. So its readers are multiplied by `before`, its writers by `after`,
// and its overlaps have the decays inside their sums. The rule then runs with alphas of 1.
#pragma once

#include <cmath>

#include "dense/scan_chunk.h"

namespace kt::scan {

// KDA's part. Its overlaps are summed pair by pair, since a matrix product would need 1 / before, which overflows.
class ChannelDecay {
 public:
  explicit ChannelDecay(const Toolkit& kit) : kit_(kit) {}

  // `weights` has a row of scales and one of biases, or no data. See `Tensors::decay_weights`.
  void start(Rows weights) {
    has_weights_ = weights.data != nullptr;
    kit_.read_or_clear(weights, weights_);
    kit_.clear(grad_weights_);
  }

  // The chunk has its probes.
  void forward(Rows input, const Chunk& chunk) const {
    const Index n = chunk.count;
    const auto& [softplus, derivatives, alphas, before] = chunk.decays;
    kit_.read(input, alphas);
    if (has_weights_) {
      kit_.add(unscaled(alphas), unscaled(weights_.down(1, 1).repeated(n)), softplus);
      kit_.softplus(softplus, derivatives);
      kit_.times(softplus, weights_.repeated(n), alphas, false);
    }
    kit_.exponentiate(alphas);
    kit_.read(alphas.as_rows(), before.down(0, 1));
    kit_.times(before, alphas.down(1, n - 1), before.down(1, n - 1), false);
    for (const Index half : {Index{0}, n}) {
      kit_.times(chunk.probes.down(half, n), before, chunk.readers.down(half, n), false);
    }
    kit_.clear(chunk.overlaps);
    kit_.decayed_dots(chunk.probes, alphas, chunk.writers, chunk.overlaps);
  }

  // `grad_probes` comes with the gradient of the readers.
  void backward(const Chunk& chunk, const KeyGradients& grads, const Block& grad_probes, const Block& grad_writers,
                Rows grad_input, bool trains_weights) const {
    const Index n = chunk.count;
    const Block& alphas = chunk.decays.alphas;
    const Block queries = chunk.probes.down(0, n);
    const Block keys = chunk.probes.down(n, n);
    const Block grad_queries = grad_probes.down(0, n);
    const Block grad_keys = grad_probes.down(n, n);
    const Block grad_earlier = grad_earlier_.down(0, n);
    const Block grad_logs = grad_logs_.down(0, n);
    const Block spare = spare_.down(0, n);

    // 1. To each token as a reader of the state and of earlier keys, and to each key as such an earlier one.
    kit_.clear(grad_earlier);
    for (const Index half : {Index{0}, n}) {
      const Block pairs = grads.overlaps.down(half, n).across(0, n);
      const Block grad = grad_probes.down(half, n);
      kit_.times(grad, chunk.decays.before, grad, false);
      kit_.decayed_multiply(pairs, keys, alphas.down(1, n - 1), grad);
      kit_.decayed_multiply(reversed_transpose(pairs), chunk.probes.down(half, n).upside_down(), alphas.upside_down(),
                            grad_earlier.upside_down());
    }

    // 2. An alpha is a factor of what is read from its token on, unless that was also written from its token on.
    kit_.add(unscaled(grad_keys), scaled(grad_earlier, kMinusOne), spare);
    kit_.times(spare, keys, grad_logs, false);
    kit_.times(grad_queries, queries, grad_logs, true);
    kit_.times(grads.state_decays, chunk.decays.before.down(n - 1, 1), grad_logs.down(n - 1, 1), true);
    accumulate_rows(grad_logs.upside_down());

    // 3. It is also a factor of `after` for the tokens that precede it.
    kit_.times(grad_writers, chunk.writers, spare, false);
    accumulate_rows(spare);
    kit_.add_to(spare, grad_logs.down(1, n - 1));
    through_softplus(chunk, grad_logs, trains_weights);
    kit_.write(grad_logs, grad_input);

    // 4. To the keys as writers, and to both sides of a token's overlap with itself, which has no decay.
    const Block after = spare.upside_down();
    std::fill_n(after.data, after.columns, 1.0F);
    kit_.times(after, alphas.upside_down(), after.down(1, n - 1), false);
    kit_.times(grad_writers, spare, grad_keys, true);
    kit_.add_to(grad_earlier, grad_keys);
    const Index diagonal = grads.overlaps.stride + 1;
    kit_.add(unscaled(grad_queries), {keys, grads.overlaps.data, diagonal}, grad_queries);
    kit_.add(unscaled(grad_keys), {queries, grads.overlaps.data, diagonal}, grad_keys);
  }

  // Summed since `start`, or since the caller cleared it.
  const Block& grad_weights() const { return grad_weights_; }

 private:
  static constexpr float kMinusOne = -1;

  // Each row becomes the sum of those up to it.
  void accumulate_rows(const Block& block) const { kit_.add_to(block, block.down(1, block.rows - 1)); }

  // From the gradient of the alphas' logarithms to that of the input, in place.
  void through_softplus(const Chunk& chunk, const Block& grad, bool trains_weights) const {
    if (!has_weights_) return;
    const Index n = chunk.count;
    if (trains_weights) kit_.times(grad, chunk.decays.softplus, grad_weights_.repeated(n), true);
    kit_.times(grad, weights_.repeated(n), grad, false);
    kit_.times(grad, chunk.decays.derivatives, grad, false);
    if (trains_weights) kit_.add_to(grad, grad_weights_.down(1, 1).repeated(n));
  }

  const Toolkit& kit_;
  Index width_ = kit_.shape().decays_by_channel ? kit_.shape().key : 0;
  bool has_weights_ = false;
  Block weights_ = kit_.block(2, width_);
  Block grad_weights_ = kit_.block(2, width_);
  Block grad_earlier_ = kit_.block(kChunk, width_);
  Block grad_logs_ = kit_.block(kChunk, width_);
  Block spare_ = kit_.block(kChunk, width_);
};

class Keys {
 public:
  explicit Keys(const Toolkit& kit) : kit_(kit) {}

  ChannelDecay& channel_decay() { return channel_decay_; }

  // Fills what the value heads share. Only KDA has `decays`.
  void forward(Rows decays, Chunk& chunk) const {
    const Index n = chunk.count;
    const Block queries = chunk.convolved.across(0, shape_.key);
    const Block keys = chunk.convolved.across(shape_.key, shape_.key);
    if (shape_.corrects) {
      query_norm_.forward(kit_, queries, chunk.probes.down(0, n), chunk.query_factors);
      key_norm_.forward(kit_, keys, chunk.probes.down(n, n), chunk.key_factors);
    }
    if (shape_.decays_by_channel) return channel_decay_.forward(decays, chunk);
    chunk.readers = shape_.corrects ? chunk.probes : queries;
    chunk.writers = shape_.corrects ? chunk.probes.down(n, n) : keys;
    kit_.multiply(chunk.readers, kit_.transpose(chunk.writers, keys_turned_), chunk.overlaps);
  }

  // Fills the query's and the key's columns of `grad_convolved`.
  void backward(const Chunk& chunk, const KeyGradients& grads, const Block& grad_convolved, Rows grad_decays,
                bool trains_decay_weights) const {
    const Index n = chunk.count;
    const Block grad_queries = grad_convolved.across(0, shape_.key);
    const Block grad_keys = grad_convolved.across(shape_.key, shape_.key);
    const Block grad_readers = kit_.transpose(grads.readers_turned.across(0, chunk.readers.rows),
                                              shape_.corrects ? grad_probes_ : grad_queries);
    const Block grad_writers = kit_.transpose(grads.writers_turned.across(0, n), grad_keys);
    if (shape_.decays_by_channel) {
      channel_decay_.backward(chunk, grads, grad_readers, grad_writers, grad_decays, trains_decay_weights);
    } else {
      const Block grad_overlaps = grads.overlaps.corner(chunk.readers.rows, n);
      kit_.multiply(grad_overlaps, chunk.writers, grad_readers, unscaled(grad_readers));
      kit_.multiply(grad_overlaps.transposed(), chunk.readers, grad_writers, unscaled(grad_writers));
      if (!shape_.corrects) return;
      kit_.add_to(grad_writers, grad_readers.down(n, n));
    }
    query_norm_.backward(kit_, chunk.probes, chunk.query_factors, grad_readers.down(0, n), grad_queries);
    key_norm_.backward(kit_, chunk.probes.down(n, n), chunk.key_factors, grad_readers.down(n, n), grad_keys);
  }

 private:
  static constexpr float kProbeEpsilon = 1e-6F;

  const Toolkit& kit_;
  HeadShape shape_ = kit_.shape();
  RowNorm query_norm_{1 / std::sqrt(static_cast<float>(shape_.key)), kProbeEpsilon};
  RowNorm key_norm_{1, kProbeEpsilon};
  ChannelDecay channel_decay_{kit_};
  Block keys_turned_ = kit_.block(shape_.key, kChunk);
  Block grad_probes_ = kit_.block(2 * kChunk, shape_.key);
};

}  // namespace kt::scan
