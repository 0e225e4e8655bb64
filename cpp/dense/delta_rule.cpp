#include "dense/delta_rule.h"

#include <atomic>
#include <deque>

#include "base/buffer.h"
#include "dense/convolution.h"
#include "dense/gated_norm.h"
#include "dense/tensors.h"

namespace kt::delta {
namespace {

// A call's sizes, which its inputs are checked against.
struct Sizes {
  Index sequences = 0;
  Index length = 0;
  Index key_heads = 0;
  HeadShape head;

  explicit Sizes(const Call& call)
      : sequences(call.inputs.beta.shape[0]), length(call.inputs.beta.shape[1]), key_heads(call.inputs.query.shape[1]) {
    const Tensors& inputs = call.inputs;
    require(inputs.query.dims == 3 && inputs.value.dims == 3 && inputs.beta.dims == 3 && inputs.taps.dims == 3,
            "query, value, beta and taps must have three dimensions");
    require(length > 0 && inputs.taps.shape[1] > 0, "the delta rule needs at least one token and one tap");
    const Index heads = inputs.beta.shape[2];
    require(key_heads > 0 && heads > 0 && heads % key_heads == 0, "the ", heads,
            " value heads must be a multiple of the ", key_heads, " key heads");
    const Index group = heads / key_heads;
    head = {inputs.query.shape[2], inputs.value.shape[2] / group, group, inputs.taps.shape[1]};
    for (const Index width : {head.key, head.value}) {
      require(width > 0 && width % kWidthMultiple == 0, "a head's width must be a multiple of ", kWidthMultiple,
              ", not ", width);
    }
    require_tensors(inputs, false);
    require_states("saved", call.saved, segments() - 1);
  }

  Index tasks() const { return sequences * key_heads; }
  Index value_heads() const { return key_heads * head.group; }
  Index segments() const { return ceil_div(length, kSavedEvery); }

  void require_heads(std::string_view name, const View& view, Index width) const {
    require_float_rows(name, view, {sequences * length, key_heads, width});
  }

  void require_states(std::string_view name, const View& view, Index count = 1) const {
    if (view) require_dense(name, view, DType::kF32, {count * sequences * value_heads(), head.key, head.value});
  }

  void require_tensors(const Tensors& tensors, bool gradients) const {
    const Index channels = key_heads * head.channels();
    require_heads("query", tensors.query, head.key);
    require_heads("key", tensors.key, head.key);
    require_heads("value", tensors.value, head.values());
    require_heads("gate", tensors.gate, head.values());
    require_dense("log_decay", tensors.log_decay, DType::kF32, {sequences, length, value_heads()});
    require_dense("beta", tensors.beta, DType::kF32, {sequences, length, value_heads()});
    if (tensors.taps || !gradients)
      require_dense("taps", tensors.taps, DType::kF32, {gradients ? sequences : 1, head.taps, channels});
    if (tensors.norm_weight || !gradients)
      require_dense("norm_weight", tensors.norm_weight, DType::kF32, {gradients ? tasks() : 1, head.value});
    if (tensors.history) require_dense("history", tensors.history, DType::kF32, {sequences, head.taps - 1, channels});
    require_states("state", tensors.state);
  }
};

// Takes one key head of one sequence after another, on one thread.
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
      expect(tokens.end, {&output, &inputs_.gate, &inputs_.value, &inputs_.key, &inputs_.query});
      load(tokens, chunk, false);
      for (Index head = 0; head < sizes_.head.group; ++head) {
        const Block& state = chunk.heads[head].state;
        rule_.select(chunk, head);
        rule_.update(chunk);
        rule_.output(chunk, norm_.input(chunk.count));
        norm_.forward(chunk.count, rows_of(inputs_.gate, first, head), rows_of(output, first, head));
        if (!last || final_state) rule_.next_state(chunk, state);
        if (last && final_state) kit_.write(state, state_of(final_state, head));
        if (!last && call_.saved && tokens.end % kSavedEvery == 0) {
          kit_.write(state, state_of(call_.saved, head, tokens.end / kSavedEvery - 1));
        }
      }
    }
  }

  void backward(Index task, const View& grad_output, const View& grad_final_state, const Tensors& grads) {
    start(task);
    for (Index head = 0; head < sizes_.head.group; ++head) {
      kit_.read_or_clear(state_of(grad_final_state, head), grad_states_[head]);
    }
    for (Index segment = sizes_.segments() - 1; segment >= 0; --segment) {
      for (Index chunk = recompute(segment) - 1; chunk >= 0; --chunk) {
        chunk_backward(chunk_at(segment * kSavedEvery + chunk * kChunk), chunks_[chunk], grad_output, grads);
      }
    }
    convolution_.finish_backward(channels_of(grads.history, sequence_), channels_of(grads.taps, sequence_));
    if (grads.norm_weight) kit_.write(norm_.grad_weight(), grads.norm_weight.rows().from(task));
    for (Index head = 0; grads.state && head < sizes_.head.group; ++head) {
      kit_.write(grad_states_[head], state_of(grads.state, head));
    }
  }

 private:
  Range chunk_at(Index first) const { return {first, lesser(first + kChunk, sizes_.length)}; }

  // This key head's part of a [tokens, key heads, width] tensor, from a token and a value head on.
  Rows rows_of(const View& view, Index first = 0, Index head = 0) const {
    return view.rows().from(sequence_ * sizes_.length + first, key_head_ * view.stride[1] + head * sizes_.head.value);
  }

  Channels channels_of(const Tensors& tensors) const {
    return {rows_of(tensors.query), rows_of(tensors.key), rows_of(tensors.value)};
  }

  // The same for a matrix whose columns are in the convolution's order.
  Channels channels_of(const View& view, Index matrix) const {
    if (!view || view.shape[1] == 0) return {};
    const Rows rows = view.matrix(matrix);
    const Index keys = sizes_.key_heads * sizes_.head.key;
    return {rows.from(0, key_head_ * sizes_.head.key), rows.from(0, keys + key_head_ * sizes_.head.key),
            rows.from(0, 2 * keys + key_head_ * sizes_.head.values())};
  }

  Rows state_of(const View& view, Index head, Index index = 0) const {
    if (!view) return {};
    return view.matrix((index * sizes_.sequences + sequence_) * sizes_.value_heads() + key_head_ * sizes_.head.group +
                       head);
  }

  float& scalar_of(const View& view, Index token, Index head) const {
    const Index row = sequence_ * sizes_.length + token;
    return static_cast<float*>(view.data)[row * sizes_.value_heads() + key_head_ * sizes_.head.group + head];
  }

  // Has the products prefetch the chunk at `first`, if there is one.
  void expect(Index first, std::initializer_list<const View*> views) const {
    kit_.next_rows().clear();
    if (first < 0 || first >= sizes_.length) return;
    for (const View* view : views) kit_.next_rows().push(rows_of(*view, first), chunk_at(first).size(), view->shape[2]);
  }

  void start(Index task) {
    sequence_ = task / sizes_.key_heads;
    key_head_ = task % sizes_.key_heads;
    convolution_.start(channels_of(inputs_), channels_of(inputs_.history, sequence_), channels_of(inputs_.taps, 0));
    norm_.start(inputs_.norm_weight.rows());
  }

  // Gives the first chunk the states with which `segment` begins.
  void restore(Index segment) {
    for (Index head = 0; head < sizes_.head.group; ++head) {
      const Rows state = segment > 0 ? state_of(call_.saved, head, segment - 1) : state_of(inputs_.state, head);
      kit_.read_or_clear(state, chunks_[0].heads[head].state);
    }
  }

  void load(Range tokens, Chunk& chunk, bool with_derivatives) {
    chunk.resize(tokens.size());
    convolution_.forward(tokens, chunk.convolved, with_derivatives ? chunk.derivatives : Block{});
    for (Index head = 0; head < sizes_.head.group; ++head) {
      Gates& gates = chunk.heads[head].gates;
      for (Index i = 0; i < chunk.count; ++i) {
        gates.log_alpha[i] = scalar_of(inputs_.log_decay, tokens.begin + i, head);
        gates.beta[i] = scalar_of(inputs_.beta, tokens.begin + i, head);
      }
    }
    rule_.prepare(chunk);
  }

  // Returns how many chunks the segment has.
  Index recompute(Index segment) {
    const Index first = segment * kSavedEvery;
    const Index count = ceil_div(lesser(kSavedEvery, sizes_.length - first), kChunk);
    restore(segment);
    for (Index i = 0; i < count; ++i) {
      expect(first + (i + 1 < count ? (i + 1) * kChunk : -kSavedEvery), {&inputs_.value, &inputs_.key, &inputs_.query});
      load(chunk_at(first + i * kChunk), chunks_[i], true);
      for (Index head = 0; head < sizes_.head.group; ++head) {
        rule_.select(chunks_[i], head);
        rule_.update(chunks_[i]);
        if (i + 1 < count) rule_.next_state(chunks_[i], chunks_[i + 1].heads[head].state);
      }
    }
    return count;
  }

  void chunk_backward(Range tokens, const Chunk& chunk, const View& grad_output, const Tensors& grads) {
    expect(tokens.begin - kChunk, {&grads.query, &grads.key, &grads.value, &grads.gate, &grad_output, &inputs_.gate});
    const Block grad_convolved = grad_convolved_.down(0, chunk.count);
    for (Index head = 0; head < sizes_.head.group; ++head) {
      rule_.select(chunk, head);
      rule_.output(chunk, norm_.input(chunk.count));
      norm_.backward(rows_of(inputs_.gate, tokens.begin, head), rows_of(grad_output, tokens.begin, head),
                     rows_of(grads.gate, tokens.begin, head), rule_.grad_output(chunk),
                     static_cast<bool>(grads.norm_weight));
      const Gates gates = rule_.backward(chunk, grad_states_[head], grad_convolved);
      for (Index i = 0; i < chunk.count; ++i) {
        scalar_of(grads.log_decay, tokens.begin + i, head) = gates.log_alpha[i];
        scalar_of(grads.beta, tokens.begin + i, head) = gates.beta[i];
      }
    }
    rule_.finish_backward(chunk, grad_convolved);
    convolution_.backward(tokens, grad_convolved, chunk.derivatives, channels_of(grads), static_cast<bool>(grads.taps));
  }

  Toolkit kit_;
  const Call& call_;
  const Tensors& inputs_ = call_.inputs;
  Sizes sizes_;
  Index sequence_ = 0;
  Index key_head_ = 0;
  Convolution convolution_{kit_};
  ChunkRule rule_{kit_};
  GatedNorm norm_{kit_, call_.gate, call_.epsilon};
  Block grad_convolved_ = kit_.block(kChunk, sizes_.head.channels());
  std::vector<Block> grad_states_;
  std::vector<Chunk> chunks_;
};

// `products` is how many of the state's size each token needs, for the profile.
void run_scans(const char* stage, Runtime& runtime, const Kernels& tier, const Call& call, const Sizes& sizes,
               Index chunks, Index products, const std::function<void(Scan&, Index task)>& body) {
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
      worker.work.flops += 2 * products * sizes.length * sizes.head.key * sizes.head.values();
    }
  });
}

}  // namespace

void forward(Runtime& runtime, const Kernels& tier, const Call& call, const View& output, const View& final_state) {
  const Sizes sizes(call);
  sizes.require_heads("output", output, sizes.head.values());
  sizes.require_states("final_state", final_state);
  run_scans("delta_rule.forward", runtime, tier, call, sizes, 1, 3,
            [&](Scan& scan, Index task) { scan.forward(task, output, final_state); });
}

void backward(Runtime& runtime, const Kernels& tier, const Call& call, const View& grad_output,
              const View& grad_final_state, const Tensors& grads) {
  const Sizes sizes(call);
  require(call.saved || sizes.segments() == 1, "backward needs the states that forward saved");
  sizes.require_tensors(grads, true);
  sizes.require_heads("grad_output", grad_output, sizes.head.values());
  sizes.require_states("grad_final_state", grad_final_state);
  run_scans("delta_rule.backward", runtime, tier, call, sizes, ceil_div(lesser(sizes.length, kSavedEvery), kChunk), 9,
            [&](Scan& scan, Index task) { scan.backward(task, grad_output, grad_final_state, grads); });
}

}  // namespace kt::delta
