#pragma once

#include <algorithm>
#include <array>

#include "dense/scan_workspace.h"

namespace kt::scan {

// One slice's channels of a caller's tensor: the query's, the key's and the values'.
using Channels = std::array<Rows, 3>;

// The causal depthwise convolution and its SiLU, for one slice of one sequence, a chunk of tokens at a time.
class Convolution {
 public:
  // What backward carries from chunk to chunk.
  struct Sums {
    Sums(const HeadShape& shape, Arena& arena)
        : earlier(arena.block(shape.taps - 1, shape.channels())),
          taps(arena.block(shape.taps, shape.channels())),
          bias(arena.block(1, shape.channels())) {}

    Block earlier;  // what later chunks add to the gradients of the taps - 1 tokens before them
    Block taps;
    Block bias;
  };

  explicit Convolution(const Toolkit& kit) : kit_(kit) {}

  // `history` has the taps - 1 tokens before the first. It and `bias` are zeros if they have no data.
  void start(const Channels& input, const Channels& history, const Channels& taps, const Channels& bias) {
    input_ = input;
    history_ = history;
    gather(taps, 0, taps_);
    has_bias_ = bias[0].data != nullptr;
    gather(bias, 0, bias_);
    kit_.clear(grad_sums_.down(0, reach()));
  }

  // Unless it is empty, `derivatives` gets those of the SiLU.
  void forward(Range tokens, const Block& output, const Block& derivatives) const {
    kit_.filter(window(tokens), taps_, output);
    if (has_bias_) kit_.add_to(bias_.repeated(output.rows), output);
    kit_.activate(Gate::kSilu, output, derivatives);
  }

  void start_backward(const Sums& sums) const {
    for (const Block& block : {sums.earlier, sums.taps, sums.bias}) kit_.clear(block);
  }

  // Chunks must come from the last to the first, since each passes gradients on to the tokens before it.
  void backward(Range tokens, const Block& grad_output, const Block& derivatives, const Channels& grad_input,
                const Sums& sums, bool trains_taps, bool trains_bias) const {
    const Index count = tokens.size();
    const Block grad_sums = grad_sums_.down(reach(), count);
    kit_.times(grad_output, derivatives, grad_sums, false);
    kit_.clear(grad_sums_.down(reach() + count, reach()));
    if (trains_bias) kit_.add_to(grad_sums, sums.bias.repeated(count));
    if (trains_taps) {
      const Block seen = window(tokens);
      for (Index tap = 0; tap < shape_.taps; ++tap) {
        kit_.times(grad_sums, seen.down(tap, count), sums.taps.down(tap, 1).repeated(count), true);
      }
    }
    const Block grad_window = window_.down(0, reach() + count);
    kit_.filter(grad_sums_, taps_.upside_down(), grad_window);
    kit_.add_to(sums.earlier, grad_window.down(count, reach()));
    kit_.read(grad_window.as_rows(), sums.earlier);
    scatter(grad_window.down(reach(), count), grad_input, tokens.begin);
  }

  // After the first chunk's backward. Each may have no data.
  void finish_backward(const Sums& sums, const Channels& grad_history, const Channels& grad_taps,
                       const Channels& grad_bias) const {
    scatter(sums.earlier, grad_history, 0);
    scatter(sums.taps, grad_taps, 0);
    scatter(sums.bias, grad_bias, 0);
  }

 private:
  Index reach() const { return shape_.taps - 1; }

  Block part(const Block& block, std::size_t index) const {
    return block.across(static_cast<Index>(index) * shape_.key, index < 2 ? shape_.key : shape_.values());
  }

  void gather(const Channels& from, Index first_row, const Block& to) const {
    if (from[0].data == nullptr) return kit_.clear(to);
    for (std::size_t i = 0; i < from.size(); ++i) kit_.read(from[i].from(first_row), part(to, i));
  }

  void scatter(const Block& from, const Channels& to, Index first_row) const {
    if (to[0].data == nullptr) return;
    for (std::size_t i = 0; i < to.size(); ++i) kit_.write(part(from, i), to[i].from(first_row));
  }

  // The inputs that `tokens` see.
  Block window(Range tokens) const {
    const Block window = window_.down(0, reach() + tokens.size());
    const Index remembered = std::max<Index>(reach() - tokens.begin, 0);
    if (remembered > 0) gather(history_, tokens.begin, window.down(0, remembered));
    gather(input_, tokens.begin - reach() + remembered, window.down(remembered, window.rows - remembered));
    return window;
  }

  const Toolkit& kit_;
  HeadShape shape_ = kit_.shape();
  Channels input_{};
  Channels history_{};
  bool has_bias_ = false;
  Block bias_ = kit_.block(1, shape_.channels());
  Block taps_ = kit_.block(shape_.taps, shape_.channels());
  Block window_ = kit_.block(kChunk + reach(), shape_.channels());
  Block grad_sums_ = kit_.block(kChunk + 2 * reach(), shape_.channels());  // a chunk's, between `reach` rows of zeros
};

}  // namespace kt::scan
