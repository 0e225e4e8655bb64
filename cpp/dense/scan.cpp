#include "dense/scan.h"

#include <atomic>
#include <deque>
#include <utility>

#include "base/buffer.h"
#include "dense/convolution.h"
#include "dense/gated_norm.h"
#include "dense/scan_keys.h"
#include "dense/scan_rule.h"
#include "dense/tensors.h"

namespace kt::scan {
namespace {

// A call's sizes, which its inputs are checked against.
struct Sizes {
  Index sequences = 0;
  Index length = 0;
  Index key_heads = 0;
  Index slices = 0;
  HeadShape head;

  explicit Sizes(const Call& call)
      : sequences(call.inputs.beta.shape[0]),
        length(call.inputs.beta.shape[1]),
        key_heads(call.inputs.query.shape[1]),
        slices(call.inputs.value.shape[1]) {
    const Tensors& inputs = call.inputs;
    require(inputs.query.dims == 3 && inputs.value.dims == 3 && inputs.beta.dims == 3 && inputs.taps.dims == 3,
            "query, value, beta and taps must have three dimensions");
    require(length > 0 && inputs.taps.shape[1] > 0, "the scan needs at least one token and one tap");
    const Index heads = inputs.beta.shape[2];
    require(key_heads > 0 && slices > 0 && heads > 0 && slices % key_heads == 0 && heads % slices == 0, "the ", heads,
            " value heads must be a multiple of the ", slices, " slices, and those of the ", key_heads, " key heads");
    head = {.key = inputs.query.shape[2],
            .value = inputs.value.shape[2] / (heads / slices),
            .group = heads / slices,
            .taps = inputs.taps.shape[1],
            .corrects = call.rule == Rule::kDelta,
            .decays_by_channel = static_cast<bool>(inputs.channel_decay)};
    for (const Index width : {head.key, head.value}) {
      require(width > 0 && width % kWidthMultiple == 0, "a head's width must be a multiple of ", kWidthMultiple,
              ", not ", width);
    }
    require(!head.decays_by_channel || (head.corrects && heads == key_heads),
            "a decay for each channel needs the delta rule, and a key head for each value head");
    require(head.decays_by_channel || !inputs.decay_weights, "decay_weights need a decay for each channel");
    require(!head.corrects || !inputs.skip, "the delta rule has no skip");
    require_tensors(inputs, false);
    require_states("saved", call.saved, segments() - 1);
  }

  Index tasks() const { return sequences * slices; }
  Index value_heads() const { return slices * head.group; }
  Index segments() const { return ceil_div(length, kSavedEvery); }

  void require_values(std::string_view name, const View& view) const {
    require_float_rows(name, view, {sequences * length, slices, head.values()});
  }

  void require_states(std::string_view name, const View& view, Index count = 1) const {
    const auto [rows, columns] = head.corrects ? std::pair(head.key, head.value) : std::pair(head.value, head.key);
    require_optional(name, view, {count * sequences * value_heads(), rows, columns});
  }

  void require_tensors(const Tensors& tensors, bool gradients) const {
    const Index keys = gradients ? slices : key_heads;
    const Index channels = 2 * keys * head.key + slices * head.values();
    const Index copies = gradients ? sequences : 1;
    require_float_rows("query", tensors.query, {sequences * length, keys, head.key});
    require_float_rows("key", tensors.key, {sequences * length, keys, head.key});
    require_values("value", tensors.value);
    require_values("gate", tensors.gate);
    if (head.decays_by_channel) {
      require_float_rows("log_decay", tensors.channel_decay, {sequences * length, slices, head.key});
    } else {
      require_dense("log_decay", tensors.log_decay, DType::kF32, {sequences, length, value_heads()});
    }
    require_dense("beta", tensors.beta, DType::kF32, {sequences, length, value_heads()});
    require_optional("taps", tensors.taps, {copies, head.taps, channels});
    require_optional("bias", tensors.bias, {copies, 1, channels});
    require_optional("decay_weights", tensors.decay_weights, {copies, 2, slices * head.key});
    require_optional("skip", tensors.skip, {copies, value_heads()});
    require_optional("norm_weight", tensors.norm_weight, {gradients ? tasks() : 1, head.value});
    require_optional("history", tensors.history, {sequences, head.taps - 1, channels});
    require_states("state", tensors.state);
  }

  static void require_optional(std::string_view name, const View& view, std::initializer_list<Index> shape) {
    if (view) require_dense(name, view, DType::kF32, shape);
  }
};

// Takes one slice of a sequence after another, on one thread.
class Scan {
 public:
  // Backward keeps a segment's chunks, and forward one at a time.
  Scan(const Kernels& tier, const Call& call, const Sizes& sizes, Index chunks, Arena& arena)
      : kit_(tier, sizes.head, arena), call_(call), sizes_(sizes) {
    for (Index head = 0; head < sizes.head.group; ++head) {
      grad_states_.push_back(arena.block(sizes.head.key, sizes.head.value));
    }
    for (Index chunk = 0; chunk < chunks; ++chunk) chunks_.emplace_back(sizes.head, arena);
  }
  Scan(const Scan&) = delete;
  Scan& operator=(const Scan&) = delete;

  void forward(Index task, const View& output, const View& final_state) {
    start(task);
    Chunk& chunk = chunks_[0];
    restore(0);
    for (Index first = 0; first < sizes_.length; first += kChunk) {
      const Range tokens = chunk_at(first);
      const bool last = tokens.end == sizes_.length;
      expect(tokens.end,
             {&output, &inputs_.gate, &inputs_.channel_decay, &inputs_.value, &inputs_.key, &inputs_.query});
      load(tokens, chunk, false);
      for (Index head = 0; head < sizes_.head.group; ++head) {
        const Block& state = chunk.heads[head].state;
        select(chunk, head);
        rule_.update(chunk);
        rule_.output(chunk, norm_.input(chunk.count));
        norm_.forward(chunk.count, rows_of(inputs_.gate, first, head), rows_of(output, first, head));
        if (!last || final_state) rule_.next_state(chunk, state);
        if (last && final_state) write_state(state, final_state, head);
        if (!last && call_.saved && tokens.end % kSavedEvery == 0) {
          kit_.write(state, state_of(call_.saved, head, tokens.end / kSavedEvery - 1));
        }
      }
    }
  }

  void backward(Index task, const View& grad_output, const View& grad_final_state, const Tensors& grads) {
    start(task);
    for (Index head = 0; head < sizes_.head.group; ++head) {
      read_state(grad_final_state, head, grad_states_[head]);
      if (grads.skip) skip_of(grads.skip, sequence_, head) = 0;
    }
    for (Index segment = sizes_.segments() - 1; segment >= 0; --segment) {
      for (Index chunk = recompute(segment) - 1; chunk >= 0; --chunk) {
        chunk_backward(chunk_at(segment * kSavedEvery + chunk * kChunk), chunks_[chunk], grad_output, grads);
      }
    }
    convolution_.finish_backward(channels_of(grads.history, sequence_), channels_of(grads.taps, sequence_),
                                 channels_of(grads.bias, sequence_));
    if (grads.decay_weights) {
      kit_.write(keys_.channel_decay().grad_weights(), decay_weights_of(grads.decay_weights, sequence_));
    }
    if (grads.norm_weight) kit_.write(norm_.grad_weight(), grads.norm_weight.rows().from(task));
    for (Index head = 0; grads.state && head < sizes_.head.group; ++head) {
      write_state(grad_states_[head], grads.state, head);
    }
  }

 private:
  Range chunk_at(Index first) const { return {first, lesser(first + kChunk, sizes_.length)}; }

  // Which of so many heads serves this slice.
  Index head_among(Index heads) const { return slice_ * heads / sizes_.slices; }
  Index value_head(Index head) const { return slice_ * sizes_.head.group + head; }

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
    if (call_.rule == Rule::kMamba) {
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
    if (call_.rule == Rule::kMamba) return kit_.read_transposed({from.data, DType::kF32, to.rows}, to);
    kit_.read(from, to);
  }

  void write_state(const Block& from, const View& view, Index head) const {
    const Rows to = state_of(view, head);
    if (call_.rule == Rule::kMamba) return kit_.write_transposed(from, {to.data, DType::kF32, from.rows});
    kit_.write(from, to);
  }

  void select(const Chunk& chunk, Index head) {
    rule_.select(chunk, head, inputs_.skip ? skip_of(inputs_.skip, 0, head) : 0);
  }

  // Has the products prefetch the chunk at `first`, if there is one.
  void expect(Index first, std::initializer_list<const View*> views) const {
    kit_.next_rows().clear();
    if (first < 0 || first >= sizes_.length) return;
    for (const View* view : views) {
      if (*view) kit_.next_rows().push(rows_of(*view, first), chunk_at(first).size(), view->shape[2]);
    }
  }

  void start(Index task) {
    sequence_ = task / sizes_.slices;
    slice_ = task % sizes_.slices;
    convolution_.start(channels_of(inputs_), channels_of(inputs_.history, sequence_), channels_of(inputs_.taps, 0),
                       channels_of(inputs_.bias, 0));
    keys_.channel_decay().start(decay_weights_of(inputs_.decay_weights, 0));
    norm_.start(inputs_.norm_weight.rows());
  }

  // Gives the first chunk the states with which `segment` begins.
  void restore(Index segment) {
    for (Index head = 0; head < sizes_.head.group; ++head) {
      const Block& state = chunks_[0].heads[head].state;
      if (segment > 0) {
        kit_.read(state_of(call_.saved, head, segment - 1), state);
      } else {
        read_state(inputs_.state, head, state);
      }
    }
  }

  void load(Range tokens, Chunk& chunk, bool with_derivatives) {
    chunk.resize(tokens.size());
    convolution_.forward(tokens, chunk.convolved, with_derivatives ? chunk.derivatives : Block{});
    for (Index head = 0; head < sizes_.head.group; ++head) {
      Gates& gates = chunk.heads[head].gates;
      for (Index i = 0; i < chunk.count; ++i) {
        if (!sizes_.head.decays_by_channel) gates.log_alpha[i] = scalar_of(inputs_.log_decay, tokens.begin + i, head);
        gates.beta[i] = scalar_of(inputs_.beta, tokens.begin + i, head);
      }
    }
    keys_.forward(rows_of(inputs_.channel_decay, tokens.begin), chunk);
  }

  // Returns how many chunks the segment has.
  Index recompute(Index segment) {
    const Index first = segment * kSavedEvery;
    const Index count = ceil_div(lesser(kSavedEvery, sizes_.length - first), kChunk);
    restore(segment);
    for (Index i = 0; i < count; ++i) {
      expect(first + (i + 1 < count ? (i + 1) * kChunk : -kSavedEvery),
             {&inputs_.channel_decay, &inputs_.value, &inputs_.key, &inputs_.query});
      load(chunk_at(first + i * kChunk), chunks_[i], true);
      for (Index head = 0; head < sizes_.head.group; ++head) {
        select(chunks_[i], head);
        rule_.update(chunks_[i]);
        if (i + 1 < count) rule_.next_state(chunks_[i], chunks_[i + 1].heads[head].state);
      }
    }
    return count;
  }

  void chunk_backward(Range tokens, const Chunk& chunk, const View& grad_output, const Tensors& grads) {
    expect(tokens.begin - kChunk,
           {&grads.query, &grads.key, &grads.value, &grads.channel_decay, &grads.gate, &grad_output, &inputs_.gate});
    const Block grad_convolved = grad_convolved_.down(0, chunk.count);
    for (Index head = 0; head < sizes_.head.group; ++head) {
      select(chunk, head);
      rule_.output(chunk, norm_.input(chunk.count));
      norm_.backward(rows_of(inputs_.gate, tokens.begin, head), rows_of(grad_output, tokens.begin, head),
                     rows_of(grads.gate, tokens.begin, head), rule_.grad_output(chunk),
                     static_cast<bool>(grads.norm_weight));
      if (grads.skip) skip_of(grads.skip, sequence_, head) += rule_.grad_skip(chunk);
      const Gates gates = rule_.backward(chunk, grad_states_[head], grad_convolved);
      for (Index i = 0; i < chunk.count; ++i) {
        if (!sizes_.head.decays_by_channel) scalar_of(grads.log_decay, tokens.begin + i, head) = gates.log_alpha[i];
        scalar_of(grads.beta, tokens.begin + i, head) = gates.beta[i];
      }
    }
    keys_.backward(chunk, rule_.key_gradients(), grad_convolved, rows_of(grads.channel_decay, tokens.begin),
                   static_cast<bool>(grads.decay_weights));
    convolution_.backward(tokens, grad_convolved, chunk.derivatives, channels_of(grads), static_cast<bool>(grads.taps),
                          static_cast<bool>(grads.bias));
  }

  Toolkit kit_;
  const Call& call_;
  const Tensors& inputs_ = call_.inputs;
  Sizes sizes_;
  Index sequence_ = 0;
  Index slice_ = 0;
  Convolution convolution_{kit_};
  Keys keys_{kit_};
  ChunkRule rule_{kit_};
  GatedNorm norm_{kit_, call_.gate, call_.epsilon};
  Block grad_convolved_ = kit_.block(kChunk, sizes_.head.channels());
  std::vector<Block> grad_states_;
  std::vector<Chunk> chunks_;
};

// For the profile, `passes` is how often a token's readers and writer are multiplied by a matrix of the state's size.
void run_scans(const char* stage, Runtime& runtime, const Kernels& tier, const Call& call, const Sizes& sizes,
               Index chunks, Index passes, const std::function<void(Scan&, Index task)>& body) {
  Arena counter;
  const Scan dry_run(tier, call, sizes, chunks, counter);
  const Index workers = lesser(sizes.tasks(), std::ssize(runtime.plan().threads) + 1);
  const Buffer scratch(workers * counter.used() * size_of(DType::kF32));
  Arena arena(scratch.as<float>());
  std::deque<Scan> scans;
  while (std::ssize(scans) < workers) scans.emplace_back(tier, call, sizes, chunks, arena);

  std::atomic<Index> taken = 0;
  Runtime::Lease(runtime).run(stage, even_tasks(sizes.tasks(), 1), [&](Worker& worker) {
    Scan& scan = scans[taken++];
    while (const Task* task = worker.tasks.take()) {
      body(scan, task->item);
      worker.work.flops +=
          2 * passes * (sizes.head.corrects ? 3 : 2) * sizes.length * sizes.head.key * sizes.head.values();
    }
  });
}

}  // namespace

void forward(Runtime& runtime, const Kernels& tier, const Call& call, const View& output, const View& final_state) {
  const Sizes sizes(call);
  sizes.require_values("output", output);
  sizes.require_states("final_state", final_state);
  run_scans("scan.forward", runtime, tier, call, sizes, 1, 1,
            [&](Scan& scan, Index task) { scan.forward(task, output, final_state); });
}

void backward(Runtime& runtime, const Kernels& tier, const Call& call, const View& grad_output,
              const View& grad_final_state, const Tensors& grads) {
  const Sizes sizes(call);
  require(call.saved || sizes.segments() == 1, "backward needs the states that forward saved");
  sizes.require_tensors(grads, true);
  sizes.require_values("grad_output", grad_output);
  sizes.require_states("grad_final_state", grad_final_state);
  run_scans("scan.backward", runtime, tier, call, sizes, ceil_div(lesser(sizes.length, kSavedEvery), kChunk), 3,
            [&](Scan& scan, Index task) { scan.backward(task, grad_output, grad_final_state, grads); });
}

}  // namespace kt::scan
