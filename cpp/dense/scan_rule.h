// The recurrence for a chunk of tokens. A value head has a state S, [key, value], and under the gated delta rule each
// token does
//
//   S = alpha S      u = beta (v - S' k)      S = S + k u'      o = S' q            (' transposes)
//
// With the chunk's tokens as rows, D[i, j] the product of the alphas after j up to i, and `before` and `after` the
// products of those up to a token and of those after it, this is
//
//   U = (I + below the diagonal of beta D * K K')^-1 beta (V - before K S)
//   O = before Q S + (D * Q K') U
//   S = (all the alphas) S + K' after U
//
// Mamba-2 does not correct by what the state holds, so U = beta V, and it adds skip V to O. `scan_keys.h` has KDA.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "dense/scan_chunk.h"

namespace kt::scan {

class ChunkRule {
 public:
  explicit ChunkRule(const Toolkit& kit) : kit_(kit) {}

  // The calls below are for the value head that was selected last. Only Mamba-2 uses `skip`.
  void select(const Chunk& chunk, Index head, float skip) {
    head_ = head;
    skip_ = skip;
    const Index n = chunk.count;
    const Gates& gates = chunk.heads[head].gates;
    // Products of the alphas keep their precision, where differences of summed logarithms would not.
    after_.fill(0);
    for (Index i = 0; i < n; ++i) {
      const float alpha = std::exp(gates.log_alpha[i]);
      before_[i] = i > 0 ? alpha * before_[i - 1] : alpha;
      minus_before_[i] = -before_[i];
      for (float& decay : after_) decay *= alpha;
      std::ranges::copy(after_, decays_.row(i));
      decays_.at(i, i) = after_[i] = 1;
    }
    kit_.times(decays_, chunk.overlaps, attention_.corner(n, n), false);
    if (!shape_.corrects) return;
    const Block system = system_.corner(n, n);
    kit_.times(decays_, chunk.overlaps.down(n, n), system, false);
    kit_.add(by_rows(system, gates.beta), {}, system);
  }

  // Fills these rows of the head's `reads`. `update` needs those of the keys, and `output` those of the queries.
  void read(const Chunk& chunk, Range rows) const {
    const Chunk::Head& head = chunk.heads[head_];
    if (rows.size() > 0)
      kit_.multiply(chunk.readers.down(rows.begin, rows.size()), head.state, head.reads.down(rows.begin, rows.size()));
  }

  // Fills the head's `updates`.
  void update(const Chunk& chunk) const {
    const Index n = chunk.count;
    const Chunk::Head& head = chunk.heads[head_];
    const Block values = values_of(chunk.convolved);
    if (shape_.corrects) kit_.add(unscaled(values), by_rows(head.reads.down(n, n), minus_before_), values);
    kit_.add(by_rows(values, head.gates.beta), {}, head.updates);
    if (shape_.corrects) kit_.solve(system_, head.updates);
  }

  void output(const Chunk& chunk, const Block& to) const {
    const Chunk::Head& head = chunk.heads[head_];
    kit_.multiply(attention_.corner(chunk.count, chunk.count), head.updates, to, by_rows(head.reads, before_));
    if (!shape_.corrects) kit_.add(unscaled(to), scaled(values_of(chunk.convolved), skip_), to);
  }

  // `to` may be the head's state.
  void next_state(const Chunk& chunk, const Block& to) const {
    const Chunk::Head& head = chunk.heads[head_];
    const Block decayed = decayed_updates_.down(0, chunk.count);
    kit_.add(by_rows(head.updates, after_), {}, decayed);
    kit_.multiply(chunk.writers.transposed(), decayed, to, by_all_alphas(chunk, head.state));
  }

  // Where the gradient of `output` goes before the calls below.
  Block grad_output(const Chunk& chunk, const ChunkGradients& grads) const {
    return grads.heads[head_].reads.down(0, chunk.count);
  }

  float grad_skip(const Chunk& chunk, const ChunkGradients& grads) const {
    return kit_.dot(grad_output(chunk, grads), values_of(chunk.convolved));
  }

  // To U from the next state and the output, and on through the system to beta (V - before K S).
  void backward_updates(const Chunk& chunk, ChunkGradients& grads) const {
    const Index n = chunk.count;
    auto& [grad_state, grad_reads, grad_after] = grads.heads[head_];
    const Block grad_u = grad_reads.down(n, n);
    kit_.multiply(chunk.writers, grad_state, grad_u);
    kit_.dots(grad_u, chunk.heads[head_].updates, grad_after.data());
    kit_.multiply(attention_.corner(n, n).transposed(), grad_output(chunk, grads), grad_u, by_rows(grad_u, after_));
    if (shape_.corrects) kit_.solve(reversed_transpose(system_.corner(n, n)), grad_u.upside_down());
  }

  // On to all but the state before the chunk. The value heads must come in order.
  Gates backward_inputs(const Chunk& chunk, const ChunkGradients& grads) {
    const Index n = chunk.count;
    const Chunk::Head& head = chunk.heads[head_];
    const ChunkGradients::Head& grad = grads.heads[head_];
    const Block grad_reads = grad.reads.down(0, chunk.readers.rows);
    Gates gates;
    kit_.dots(grad.reads.down(n, n), values_of(chunk.convolved), gates.beta.data());

    // 1. To the pairs of tokens, and to K from the next state.
    const Block grad_pairs = grad_pairs_.corner(grad_reads.rows, n);
    const Block updates_turned = kit_.transpose(head.updates, turned_);
    kit_.multiply(grad_reads, updates_turned, grad_pairs);
    backward_pairs(chunk, grad_pairs, gates);
    kit_.times(updates_turned, {after_.data(), shape_.value, n}, updates_turned, false);
    sum_over_heads(grad.state, updates_turned, key_grads_.writers_turned);

    // 2. To V and the reads, and through them to the readers.
    backward_reads(chunk, grad.reads, values_of(grads.convolved.down(0, n)), grad.reads);
    sum_over_heads(head.state, kit_.transpose(grad_reads, turned_), key_grads_.readers_turned);
    if (shape_.decays_by_channel) {
      kit_.dots(grad.state, head.state, key_grads_.state_decays.data);
    } else {
      backward_alphas(chunk, grad, gates);
    }
    return gates;
  }

  // These two give the gradient of the state before the chunk: one before `backward_inputs`, and one after it.
  void backward_state(const Chunk& chunk, const ChunkGradients& grads, const Block& to) const {
    backward_reads(chunk, grads.heads[head_].reads, decayed_updates_.down(0, chunk.count), grad_reads_);
    through_reads(chunk, grad_reads_, grads.heads[head_].state, to);
  }

  void backward_state_in_place(const Chunk& chunk, const ChunkGradients& grads) const {
    const ChunkGradients::Head& grad = grads.heads[head_];
    through_reads(chunk, grad.reads, grad.state, grad.state);
  }

  // After the last head's `backward_inputs`.
  const KeyGradients& key_gradients() const { return key_grads_; }

 private:
  Block values_of(const Block& channels) const {
    return channels.across(2 * shape_.key + head_ * shape_.value, shape_.value);
  }

  Scaled by_all_alphas(const Chunk& chunk, const Block& state) const {
    const Index last = chunk.count - 1;
    return shape_.decays_by_channel ? Scaled{state, chunk.decays.before.row(last)} : scaled(state, before_[last]);
  }

  // `from` is as `backward_updates` leaves it, and may be `to`.
  void backward_reads(const Chunk& chunk, const Block& from, const Block& grad_v, const Block& to) const {
    const Index n = chunk.count;
    const Block grad_o = from.down(0, n);
    kit_.add(by_rows(from.down(n, n), chunk.heads[head_].gates.beta),
             shape_.corrects ? Scaled{} : scaled(grad_o, skip_), grad_v);
    kit_.add(by_rows(grad_o, before_), {}, to.down(0, n));
    if (shape_.corrects) kit_.add(by_rows(grad_v, minus_before_), {}, to.down(n, n));
  }

  void through_reads(const Chunk& chunk, const Block& grad_reads, const Block& grad_state, const Block& to) const {
    kit_.multiply(chunk.readers.transposed(), grad_reads.down(0, chunk.readers.rows), to,
                  by_all_alphas(chunk, grad_state));
  }

  void sum_over_heads(const Block& a, const Block& b, const Block& sum) const {
    kit_.multiply(a, b, sum.across(0, b.columns), head_ == 0 ? Scaled{} : unscaled(sum));
  }

  // `grad_pairs` has the gradient of `attention_`, and under the delta rule the negated one of `system_` below it.
  void backward_pairs(const Chunk& chunk, const Block& grad_pairs, Gates& grads) const {
    const Index n = chunk.count;
    const Block& grad_overlaps = key_grads_.overlaps;
    if (head_ == 0) kit_.clear(grad_overlaps);
    const PerToken& beta = chunk.heads[head_].gates.beta;
    PerToken spanning{};  // for each j, the gradients of the logarithms of D[i, j] from this i down
    for (Index i = n - 1; i >= 0; --i) {
      const float* decays = decays_.row(i);
      for (Index j = 0; j < i; ++j) {
        const float by_query = grad_pairs.row(i)[j] * decays[j];
        spanning[j] += by_query * chunk.overlaps.row(i)[j];
        grad_overlaps.row(i)[j] += by_query;
      }
      grad_overlaps.at(i, i) += grad_pairs.at(i, i);
      if (shape_.corrects) {
        PerToken by_beta{};
        for (Index j = 0; j < i; ++j) {
          const float by_key = -grad_pairs.row(n + i)[j] * decays[j];
          by_beta[j] = by_key * chunk.overlaps.row(n + i)[j];
          spanning[j] += beta[i] * by_beta[j];
          grad_overlaps.row(n + i)[j] += beta[i] * by_key;
        }
        grads.beta[i] += std::reduce(by_beta.begin(), by_beta.begin() + i);
      }
      grads.log_alpha[i] += std::reduce(spanning.begin(), spanning.begin() + i);
    }
  }

  // An alpha is a factor of `before` from its token on, and of `after` for the tokens that precede it.
  void backward_alphas(const Chunk& chunk, const ChunkGradients::Head& grad, Gates& grads) const {
    const Index n = chunk.count;
    std::array<float, 2 * kChunk> by_reads{};
    kit_.dots(grad.reads.down(0, chunk.readers.rows), chunk.heads[head_].reads, by_reads.data());
    float from_here = before_[n - 1] * kit_.dot(grad.state, chunk.heads[head_].state);
    float preceding = 0;
    for (Index i = 0; i < n; ++i) {
      from_here += by_reads[n - 1 - i] + by_reads[2 * n - 1 - i];
      grads.log_alpha[n - 1 - i] += from_here;
      grads.log_alpha[i] += preceding;
      preceding += after_[i] * grad.after[i];
    }
  }

  const Toolkit& kit_;
  HeadShape shape_ = kit_.shape();

  Index head_ = 0;
  float skip_ = 0;
  PerToken before_{};
  PerToken minus_before_{};
  PerToken after_{};
  Block decays_ = kit_.block(kChunk, kChunk);     // D, with zeros above the diagonal
  Block attention_ = kit_.block(kChunk, kChunk);  // D * Q K'
  Block system_ = kit_.block(kChunk, kChunk);     // beta D * K K'

  Block turned_ = kit_.block(shape_.value, 2 * kChunk);  // a transpose that is about to be multiplied
  Block decayed_updates_ = kit_.block(kChunk, shape_.value);
  Block grad_reads_ = kit_.block(2 * kChunk, shape_.value);
  Block grad_pairs_ = kit_.block(2 * kChunk, kChunk);
  KeyGradients key_grads_{kit_};
};

}  // namespace kt::scan
