// The gated delta rule for a chunk of tokens. A value head has a state S, [key, value], and each token does
//
//   S = alpha S      u = beta (v - S' k)      S = S + k u'      o = S' q            (' transposes)
//
// With the chunk's tokens as rows, D[i, j] the product of the alphas after j up to i, and `before` and `after` the
// products of those up to a token and of those after it, this is
//
//   U = (I + below the diagonal of beta D * K K')^-1 beta (V - before K S)
//   O = before Q S + (D * Q K') U
//   S = (all the alphas) S + K' after U
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "dense/delta_workspace.h"

namespace kt::delta {

using PerToken = std::array<float, kChunk>;

inline Scaled by_rows(const Block& block, const PerToken& scales) { return {block, scales.data()}; }

// The scalars of one value head in one chunk, or their gradients.
struct Gates {
  PerToken log_alpha{};
  PerToken beta{};
};

// Scales each row to `length`, as x * length / sqrt(x . x + epsilon).
struct RowNorm {
  float length;
  float epsilon;

  // `factors` gets what each row was multiplied by.
  void forward(const Toolkit& kit, const Block& from, const Block& to, PerToken& factors) const {
    kit.dots(from, from, factors.data());
    for (Index i = 0; i < from.rows; ++i) factors[i] = length / std::sqrt(factors[i] + epsilon);
    kit.add(by_rows(from, factors), {}, to);
  }

  void backward(const Toolkit& kit, const Block& normalised, const PerToken& factors, const Block& grad,
                const Block& to) const {
    PerToken along{};
    kit.dots(grad, normalised, along.data());
    for (Index i = 0; i < grad.rows; ++i) along[i] *= -factors[i] / (length * length);
    kit.add(by_rows(grad, factors), by_rows(normalised, along), to);
  }
};

// What the forward of a chunk leaves for its backward.
struct Chunk {
  struct Head {
    Gates gates;
    Block state;    // before the chunk
    Block reads;    // Q S above K S
    Block updates;  // U
  };

  Chunk(const HeadShape& shape, Arena& arena)
      : convolved(arena.block(kChunk, shape.channels())),
        derivatives(arena.block(kChunk, shape.channels())),
        probes(arena.block(2 * kChunk, shape.key)),
        overlaps(arena.block(2 * kChunk, kChunk)),
        heads(shape.group) {
    for (Head& head : heads) {
      head.state = arena.block(shape.key, shape.value);
      head.reads = arena.block(2 * kChunk, shape.value);
      head.updates = arena.block(kChunk, shape.value);
    }
  }

  void resize(Index tokens) {
    count = convolved.rows = derivatives.rows = overlaps.columns = tokens;
    probes.rows = overlaps.rows = 2 * tokens;
    for (Head& head : heads) {
      head.reads.rows = 2 * tokens;
      head.updates.rows = tokens;
    }
  }

  Index count = 0;
  Block convolved;    // query, key and values. Each head's values become V - before K S
  Block derivatives;  // of the convolution's SiLU
  Block probes;       // Q above K, normalised
  Block overlaps;     // Q K' above K K'
  PerToken query_factors{};
  PerToken key_factors{};
  std::vector<Head> heads;
};

class ChunkRule {
 public:
  explicit ChunkRule(const Toolkit& kit) : kit_(kit) {}

  // Fills `probes` and `overlaps`, which the value heads share.
  void prepare(Chunk& chunk) const {
    const Index n = chunk.count;
    const Block keys = chunk.probes.down(n, n);
    query_norm_.forward(kit_, chunk.convolved.across(0, shape_.key), chunk.probes.down(0, n), chunk.query_factors);
    key_norm_.forward(kit_, chunk.convolved.across(shape_.key, shape_.key), keys, chunk.key_factors);
    kit_.multiply(chunk.probes, kit_.transpose(keys, turned_), chunk.overlaps);
  }

  // The calls below are for the value head that was selected last.
  void select(const Chunk& chunk, Index head) {
    head_ = head;
    const Index n = chunk.count;
    const Gates& gates = chunk.heads[head].gates;
    // Products of the alphas keep their precision, where differences of summed logarithms would not.
    after_.fill(0);
    for (Index i = 0; i < n; ++i) {
      const float alpha = flushed(std::exp(gates.log_alpha[i]));
      before_[i] = flushed(i > 0 ? alpha * before_[i - 1] : alpha);
      minus_before_[i] = -before_[i];
      for (float& decay : after_) decay = flushed(alpha * decay);
      std::ranges::copy(after_, decays_.row(i));
      decays_.at(i, i) = after_[i] = 1;
    }
    const Block system = system_.corner(n, n);
    kit_.times(decays_, chunk.overlaps, attention_.corner(n, n), false);
    kit_.times(decays_, chunk.overlaps.down(n, n), system, false);
    kit_.add(by_rows(system, gates.beta), {}, system);
  }

  // Fills the head's `reads` and `updates`.
  void update(const Chunk& chunk) const {
    const Index n = chunk.count;
    const Chunk::Head& head = chunk.heads[head_];
    const Block errors = values_of(chunk.convolved);
    kit_.multiply(chunk.probes, head.state, head.reads);
    kit_.add(unscaled(errors), by_rows(head.reads.down(n, n), minus_before_), errors);
    kit_.add(by_rows(errors, head.gates.beta), {}, head.updates);
    kit_.solve(system_, head.updates);
  }

  void output(const Chunk& chunk, const Block& to) const {
    const Chunk::Head& head = chunk.heads[head_];
    kit_.multiply(attention_.corner(chunk.count, chunk.count), head.updates, to, by_rows(head.reads, before_));
  }

  // `to` may be the head's state.
  void next_state(const Chunk& chunk, const Block& to) const {
    const Index n = chunk.count;
    const Chunk::Head& head = chunk.heads[head_];
    const Block decayed = decayed_updates_.down(0, n);
    kit_.add(by_rows(head.updates, after_), {}, decayed);
    kit_.multiply(chunk.probes.down(n, n).transposed(), decayed, to, scaled(head.state, before_[n - 1]));
  }

  // Where the gradient of `output` goes before `backward`.
  Block grad_output(const Chunk& chunk) const { return grad_reads_.down(0, chunk.count); }

  // For each value head in order. `grad_state` goes from the gradient of the state after the chunk to that of the one
  // before it.
  Gates backward(const Chunk& chunk, const Block& grad_state, const Block& grad_convolved) {
    const Index n = chunk.count;
    const Chunk::Head& head = chunk.heads[head_];
    const Block grad_reads = grad_reads_.down(0, 2 * n);
    const Block grad_o = grad_reads.down(0, n);
    const Block grad_u = grad_reads.down(n, n);
    Gates grads;

    // 1. To U from the next state and the output, and on through the system to beta (V - before K S).
    PerToken grad_after{};
    kit_.multiply(chunk.probes.down(n, n), grad_state, grad_u);
    kit_.dots(grad_u, head.updates, grad_after.data());
    kit_.multiply(attention_.corner(n, n).transposed(), grad_o, grad_u, by_rows(grad_u, after_));
    kit_.solve(system_.corner(n, n).upside_down().transposed().upside_down(), grad_u.upside_down());
    kit_.dots(grad_u, values_of(chunk.convolved), grads.beta.data());

    // 2. To the pairs of tokens, and to K from the next state.
    const Block grad_pairs = grad_pairs_.corner(2 * n, n);
    const Block updates_turned = kit_.transpose(head.updates, turned_);
    kit_.multiply(grad_reads, updates_turned, grad_pairs);
    backward_pairs(chunk, grad_pairs, grads);
    const Block grad_probes_turned = grad_probes_turned_.across(0, 2 * n);
    const Block grad_keys_turned = grad_probes_turned.across(n, n);
    if (head_ == 0) kit_.clear(grad_probes_turned);
    kit_.times(updates_turned, {after_.data(), shape_.value, n}, updates_turned, false);
    kit_.multiply(grad_state, updates_turned, grad_keys_turned, unscaled(grad_keys_turned));

    // 3. To V and the reads, and through them to Q, K and the state.
    kit_.add(by_rows(grad_u, head.gates.beta), {}, values_of(grad_convolved));
    kit_.add(by_rows(grad_o, before_), {}, grad_o);
    kit_.add(by_rows(values_of(grad_convolved), minus_before_), {}, grad_u);
    kit_.multiply(head.state, kit_.transpose(grad_reads, turned_), grad_probes_turned, unscaled(grad_probes_turned));
    const float grad_all_alphas = kit_.dot(grad_state, head.state);
    kit_.multiply(chunk.probes.transposed(), grad_reads, grad_state, scaled(grad_state, before_[n - 1]));

    // 4. An alpha is a factor of `before` from its token on, and of `after` for the tokens that precede it.
    std::array<float, 2 * kChunk> by_reads{};
    kit_.dots(grad_reads, head.reads, by_reads.data());
    float from_here = before_[n - 1] * grad_all_alphas;
    float preceding = 0;
    for (Index i = 0; i < n; ++i) {
      from_here += by_reads[n - 1 - i] + by_reads[2 * n - 1 - i];
      grads.log_alpha[n - 1 - i] += from_here;
      grads.log_alpha[i] += preceding;
      preceding += after_[i] * grad_after[i];
    }
    return grads;
  }

  // Then this completes `grad_convolved` with the query's and the key's columns.
  void finish_backward(const Chunk& chunk, const Block& grad_convolved) const {
    const Index n = chunk.count;
    const Block grad_overlaps = grad_overlaps_.corner(2 * n, n);
    const Block grad_probes = kit_.transpose(grad_probes_turned_.across(0, 2 * n), grad_probes_);
    const Block keys = chunk.probes.down(n, n);
    const Block grad_keys = grad_probes.down(n, n);
    kit_.multiply(grad_overlaps, keys, grad_probes, unscaled(grad_probes));
    kit_.multiply(grad_overlaps.transposed(), chunk.probes, grad_keys, unscaled(grad_keys));
    query_norm_.backward(kit_, chunk.probes, chunk.query_factors, grad_probes.down(0, n),
                         grad_convolved.across(0, shape_.key));
    key_norm_.backward(kit_, keys, chunk.key_factors, grad_keys, grad_convolved.across(shape_.key, shape_.key));
  }

 private:
  static constexpr float kProbeEpsilon = 1e-6F;

  // Smaller decays change no FP32 sum, and their products would be denormal, which some cores multiply very slowly.
  static float flushed(float decay) {
    constexpr float kNegligible = 0x1p-50F;
    return decay < kNegligible ? 0 : decay;
  }

  Block values_of(const Block& channels) const {
    return channels.across(2 * shape_.key + head_ * shape_.value, shape_.value);
  }

  // `grad_pairs` has the gradient of `attention_` above the negated one of `system_`.
  void backward_pairs(const Chunk& chunk, const Block& grad_pairs, Gates& grads) const {
    const Index n = chunk.count;
    if (head_ == 0) kit_.clear(grad_overlaps_);
    const PerToken& beta = chunk.heads[head_].gates.beta;
    PerToken spanning{};  // for each j, the gradients of the logarithms of D[i, j] from this i down
    for (Index i = n - 1; i >= 0; --i) {
      const float* decays = decays_.row(i);
      PerToken by_beta{};
      for (Index j = 0; j < i; ++j) {
        const float by_query = grad_pairs.row(i)[j] * decays[j];
        const float by_key = -grad_pairs.row(n + i)[j] * decays[j];
        by_beta[j] = by_key * chunk.overlaps.row(n + i)[j];
        spanning[j] += by_query * chunk.overlaps.row(i)[j] + beta[i] * by_beta[j];
        grad_overlaps_.row(i)[j] += by_query;
        grad_overlaps_.row(n + i)[j] += beta[i] * by_key;
      }
      grad_overlaps_.at(i, i) += grad_pairs.at(i, i);
      grads.beta[i] += std::reduce(by_beta.begin(), by_beta.begin() + i);
      grads.log_alpha[i] += std::reduce(spanning.begin(), spanning.begin() + i);
    }
  }

  const Toolkit& kit_;
  HeadShape shape_ = kit_.shape();
  RowNorm query_norm_{1 / std::sqrt(static_cast<float>(shape_.key)), kProbeEpsilon};
  RowNorm key_norm_{1, kProbeEpsilon};

  Index head_ = 0;
  PerToken before_{};
  PerToken minus_before_{};
  PerToken after_{};
  Block decays_ = kit_.block(kChunk, kChunk);     // D, with zeros above the diagonal
  Block attention_ = kit_.block(kChunk, kChunk);  // D * Q K'
  Block system_ = kit_.block(kChunk, kChunk);     // beta D * K K'

  // A transpose that is about to be multiplied.
  Block turned_ = kit_.block(std::max(shape_.key, shape_.value), 2 * kChunk);
  Block decayed_updates_ = kit_.block(kChunk, shape_.value);
  Block grad_reads_ = kit_.block(2 * kChunk, shape_.value);
  Block grad_pairs_ = kit_.block(2 * kChunk, kChunk);
  Block grad_overlaps_ = kit_.block(2 * kChunk, kChunk);           // summed over the value heads
  Block grad_probes_turned_ = kit_.block(shape_.key, 2 * kChunk);  // the same
  Block grad_probes_ = kit_.block(2 * kChunk, shape_.key);
};

}  // namespace kt::delta
