#pragma once

#include "dense/convolution.h"
#include "dense/scan_sizes.h"

namespace kt::scan {

// Where one slice of one sequence lies in the callers' tensors.
class SliceViews {
 public:
  SliceViews(const Toolkit& kit, const Sizes& sizes, Rule rule) : kit_(kit), sizes_(sizes), rule_(rule) {}

  void select(Index run) {
    sequence_ = run / sizes_.slices;
    slice_ = run % sizes_.slices;
  }
  Index sequence() const { return sequence_; }

  // This slice's part of a [tokens, heads, width] tensor, from a token and a value head on.
  Rows rows_of(const View& view, Index first = 0, Index head = 0) const {
    if (!view) return {};
    const Index column = head_among(view.shape[1]) * view.stride[1] + head * sizes_.head.value;
    return view.rows().from(sequence_ * sizes_.length + first, column);
  }

  Channels channels_of(const Tensors& tensors) const {
    return {rows_of(tensors.query), rows_of(tensors.key), rows_of(tensors.value)};
  }

  // The same for a matrix whose columns are in the convolution's order.
  Channels channels_of(const View& view, Index matrix) const {
    if (!view || view.shape[1] == 0) return {};
    const Rows rows = view.matrix(matrix);
    const Index values = sizes_.slices * sizes_.head.values();
    const Index keys = (view.shape[2] - values) / 2;
    const Index key = head_among(keys / sizes_.head.key) * sizes_.head.key;
    const Index value = slice_ * sizes_.head.values();
    if (rule_ == Rule::kMamba) {
      return {rows.from(0, values + keys + key), rows.from(0, values + key), rows.from(0, value)};
    }
    return {rows.from(0, key), rows.from(0, keys + key), rows.from(0, 2 * keys + value)};
  }

  Rows decay_weights_of(const View& view, Index matrix) const {
    return view ? view.matrix(matrix).from(0, slice_ * sizes_.head.key) : Rows{};
  }

  float& skip_of(const View& view, Index row, Index head) const {
    return view.rows().row<float>(row)[value_head(head)];
  }

  float& scalar_of(const View& view, Index token, Index head) const {
    return view.matrix(sequence_).row<float>(token)[value_head(head)];
  }

  // As [key width, value width], whatever the view's shape is.
  Rows state_of(const View& view, Index head, Index index = 0) const {
    const Rows rows = view.matrix((index * sizes_.sequences + sequence_) * sizes_.value_heads() + value_head(head));
    return {rows.data, DType::kF32, sizes_.head.value};
  }

  // These two are for the callers' states, which Mamba-2 has transposed.
  void read_state(const View& view, Index head, const Block& to) const {
    if (!view) return kit_.clear(to);
    const Rows from = state_of(view, head);
    if (rule_ == Rule::kMamba) return kit_.read_transposed({from.data, DType::kF32, to.rows}, to);
    kit_.read(from, to);
  }

  void write_state(const Block& from, const View& view, Index head) const {
    const Rows to = state_of(view, head);
    if (rule_ == Rule::kMamba) return kit_.write_transposed(from, {to.data, DType::kF32, from.rows});
    kit_.write(from, to);
  }

 private:
  // Which of so many heads serves this slice.
  Index head_among(Index heads) const { return slice_ * heads / sizes_.slices; }
  Index value_head(Index head) const { return slice_ * sizes_.head.group + head; }

  const Toolkit& kit_;
  const Sizes& sizes_;
  Rule rule_;
  Index sequence_ = 0;
  Index slice_ = 0;
};

}  // namespace kt::scan
