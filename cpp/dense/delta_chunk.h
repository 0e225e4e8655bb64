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

#include <array>
#include <vector>

#include "dense/delta_workspace.h"

namespace kt::delta {

using PerToken = std::array<float, kChunk>;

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
  void forward(const Toolkit& kit, const Block& from, const Block& to, PerToken& factors) const;
  void backward(const Toolkit& kit, const Block& normalised, const PerToken& factors, const Block& grad,
                const Block& to) const;
};

// What the forward of a chunk leaves for its backward.
struct Chunk {
  struct Head {
    Gates gates;
    Block state;    // before the chunk
    Block reads;    // Q S above K S
    Block updates;  // U
  };

  Chunk(const HeadShape& shape, Arena& arena);

  void resize(Index tokens);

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
  ChunkRule(const Toolkit& toolkit, const HeadShape& shape, Arena& arena);

  // Fills `probes` and `overlaps`, which the value heads share.
  void prepare(Chunk& chunk) const;

  // The calls below are for the value head that was selected last.
  void select(const Chunk& chunk, Index head);
  // Fills the head's `reads` and `updates`.
  void update(const Chunk& chunk) const;
  void output(const Chunk& chunk, const Block& to) const;
  // `to` may be the head's state.
  void next_state(const Chunk& chunk, const Block& to) const;

  // Where the gradient of `output` goes before `backward`.
  Block grad_output(const Chunk& chunk) const { return grad_reads_.down(0, chunk.count); }
  // For each value head in order. `grad_state` goes from the gradient of the state after the chunk to that of the one
  // before it.
  Gates backward(const Chunk& chunk, const Block& grad_state, const Block& grad_convolved);
  // Then this completes `grad_convolved` with the query's and the key's columns.
  void finish_backward(const Chunk& chunk, const Block& grad_convolved) const;

 private:
  Block values_of(const Block& channels) const {
    return channels.across(2 * shape_.key + head_ * shape_.value, shape_.value);
  }
  void backward_pairs(const Chunk& chunk, const Block& grad_pairs, Gates& grads) const;

  const Toolkit& kit_;
  HeadShape shape_;
  RowNorm query_norm_;
  RowNorm key_norm_;

  Index head_ = 0;
  PerToken before_{};
  PerToken after_{};
  Block decays_;     // D, with zeros above the diagonal
  Block attention_;  // D * Q K'
  Block system_;     // beta D * K K'

  Block turned_;  // a transpose that is about to be multiplied
  Block decayed_updates_;
  Block grad_reads_;
  Block grad_pairs_;
  Block grad_overlaps_;       // summed over the value heads
  Block grad_probes_turned_;  // the same
  Block grad_probes_;
};

}  // namespace kt::delta
