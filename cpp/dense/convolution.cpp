#include "dense/convolution.h"

#include <algorithm>

namespace kt::delta {

Convolution::Convolution(const Toolkit& toolkit, const HeadShape& shape, Arena& arena)
    : kit_(toolkit),
      shape_(shape),
      taps_(arena.block(shape.taps, shape.channels())),
      window_(arena.block(kChunk + reach(), shape.channels())),
      grad_taps_(arena.block(shape.taps, shape.channels())),
      grad_sums_(arena.block(kChunk + 2 * reach(), shape.channels())),
      carried_(arena.block(reach(), shape.channels())) {}

Block Convolution::part(const Block& block, std::size_t index) const {
  return block.across(static_cast<Index>(index) * shape_.key, index < 2 ? shape_.key : shape_.values());
}

void Convolution::gather(const Channels& from, Index first_row, const Block& to) const {
  if (from[0].data == nullptr) return kit_.clear(to);
  for (std::size_t i = 0; i < from.size(); ++i) kit_.read(from[i].from(first_row), part(to, i));
}

void Convolution::scatter(const Block& from, const Channels& to, Index first_row) const {
  if (to[0].data == nullptr) return;
  for (std::size_t i = 0; i < to.size(); ++i) kit_.write(part(from, i), to[i].from(first_row));
}

void Convolution::start(const Channels& input, const Channels& history, const Channels& taps) {
  input_ = input;
  history_ = history;
  gather(taps, 0, taps_);
  kit_.clear(grad_taps_);
  kit_.clear(carried_);
  kit_.clear(grad_sums_.down(0, reach()));
}

Block Convolution::window(Range tokens) const {
  const Block window = window_.down(0, reach() + tokens.size());
  const Index remembered = std::max<Index>(reach() - tokens.begin, 0);
  if (remembered > 0) gather(history_, tokens.begin, window.down(0, remembered));
  gather(input_, tokens.begin - reach() + remembered, window.down(remembered, window.rows - remembered));
  return window;
}

void Convolution::forward(Range tokens, const Block& output, const Block& derivatives) const {
  kit_.filter(window(tokens), taps_, output);
  kit_.activate(Gate::kSilu, output, derivatives);
}

void Convolution::backward(Range tokens, const Block& grad_output, const Block& derivatives, const Channels& grad_input,
                           bool trains_taps) const {
  const Index count = tokens.size();
  const Block grad_sums = grad_sums_.down(reach(), count);
  kit_.times(grad_output, derivatives, grad_sums, false);
  kit_.clear(grad_sums_.down(reach() + count, reach()));
  if (trains_taps) {
    const Block seen = window(tokens);
    for (Index tap = 0; tap < shape_.taps; ++tap) {
      kit_.times(grad_sums, seen.down(tap, count), grad_taps_.down(tap, 1).repeated(count), true);
    }
  }
  const Block grad_window = window_.down(0, reach() + count);
  kit_.filter(grad_sums_, taps_.upside_down(), grad_window);
  const Block last = grad_window.down(count, reach());
  kit_.add(unscaled(last), unscaled(carried_), last);
  kit_.read(grad_window.as_rows(), carried_);
  scatter(grad_window.down(reach(), count), grad_input, tokens.begin);
}

void Convolution::finish_backward(const Channels& grad_history, const Channels& grad_taps) const {
  scatter(carried_, grad_history, 0);
  scatter(grad_taps_, grad_taps, 0);
}

}  // namespace kt::delta
