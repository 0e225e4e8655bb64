#include "dense/scan.h"

#include <atomic>
#include <deque>

#include "base/buffer.h"
#include "dense/gated_norm.h"
#include "dense/scan_keys.h"
#include "dense/scan_rule.h"
#include "dense/scan_schedule.h"
#include "dense/scan_slice.h"

namespace kt::scan {
namespace {

// What one segment of a run leaves for the next.
struct Carry {
  Carry(const HeadShape& shape, Arena& arena)
      : convolution(shape, arena),
        norm_weight(arena.block(1, shape.value)),
        decay_weights(arena.block(2, shape.decays_by_channel ? shape.key : 0)) {
    for (Index head = 0; head < shape.group; ++head) states.push_back(arena.block(shape.key, shape.value));
  }

  std::vector<Block> states;  // or their gradients. Only a relay uses them
  Convolution::Sums convolution;
  Block norm_weight;
  Block decay_weights;
};

// The tensors of a call that are not its inputs. Each direction has its own.
struct Others {
  View output{};
  View final_state{};
  View grad_output{};
  View grad_final_state{};
  Tensors grads{};
};

// Takes one task after another, on one thread. `scan_schedule.h` has the two kinds of task.
class Scan {
 public:
  // A whole run goes forward a chunk at a time. Going backward, it keeps a segment's chunks and one chunk's gradients.
  Scan(const Kernels& tier, const Call& call, const Others& others, const Sizes& sizes, Schedule& schedule,
       Arena& arena)
      : kit_(tier, sizes.head, arena),
        call_(call),
        others_(others),
        sizes_(sizes),
        schedule_(schedule),
        grad_skips_(sizes.head.group) {
    const Index in_relay = schedule.relays() ? sizes.chunks_in(0) : 1;
    const bool is_forward = static_cast<bool>(others.output);
    while (std::ssize(chunks_) < (is_forward ? in_relay : sizes.chunks_in(0))) chunks_.emplace_back(sizes.head, arena);
    while (std::ssize(chunk_grads_) < (is_forward ? 0 : in_relay)) chunk_grads_.emplace_back(sizes.head, arena);
  }
  Scan(const Scan&) = delete;
  Scan& operator=(const Scan&) = delete;

  void forward_run(const Task& task, const Carry& /*carry*/) {
    start(task.item);
    Chunk& chunk = chunks_[0];
    restore(0);
    for (Index i = 0; i * kChunk < sizes_.length; ++i) {
      const Range tokens = sizes_.tokens_of(0, i);
      expect(tokens.end,
             {&others_.output, &inputs_.gate, &inputs_.channel_decay, &inputs_.value, &inputs_.key, &inputs_.query});
      load(tokens, chunk, false);
      for (Index head = 0; head < heads_; ++head) {
        select(chunk, head);
        rule_.read(chunk, {0, chunk.readers.rows});
        rule_.update(chunk);
        write_output(tokens, chunk, head);
        pass_state(tokens, chunk, head, chunk.heads[head].state);
      }
    }
  }

  void forward_segment(const Task& task, const Carry& carry) {
    start(task.item);
    const Index segment = task.rows.begin;
    const Index count = sizes_.chunks_in(segment);
    kit_.next_rows().clear();
    for (Index i = 0; i < count; ++i) load(sizes_.tokens_of(segment, i), chunks_[i], false);
    for (Index head = 0; head < heads_; ++head) {
      schedule_.in_turn(task, head, [&] {
        if (segment == 0) views_.read_state(inputs_.state, head, carry.states[head]);
        kit_.read(carry.states[head].as_rows(), chunks_[0].heads[head].state);
        for (Index i = 0; i < count; ++i) {
          const Chunk& chunk = chunks_[i];
          select(chunk, head);
          rule_.read(chunk, {chunk.count, chunk.readers.rows});
          rule_.update(chunk);
          pass_state(sizes_.tokens_of(segment, i), chunk, head,
                     i + 1 < count ? chunks_[i + 1].heads[head].state : carry.states[head]);
        }
      });
    }
    for (Index i = 0; i < count; ++i) {
      for (Index head = 0; head < heads_; ++head) {
        select(chunks_[i], head);
        rule_.read(chunks_[i], {0, chunks_[i].count});
        write_output(sizes_.tokens_of(segment, i), chunks_[i], head);
      }
    }
  }

  void backward_run(const Task& task, const Carry& carry) {
    ChunkGradients& grads = chunk_grads_[0];
    start(task.item);
    start_sums(carry);
    for (Index head = 0; head < heads_; ++head)
      views_.read_state(others_.grad_final_state, head, grads.heads[head].state);
    for (Index segment = sizes_.segments() - 1; segment >= 0; --segment) {
      recompute(segment);
      for (Index i = sizes_.chunks_in(segment) - 1; i >= 0; --i) {
        const Range tokens = sizes_.tokens_of(segment, i);
        const Chunk& chunk = chunks_[i];
        expect(tokens.begin - kChunk, {&grads_.query, &grads_.key, &grads_.value, &grads_.channel_decay, &grads_.gate,
                                       &others_.grad_output, &inputs_.gate});
        for (Index head = 0; head < heads_; ++head) {
          select(chunk, head);
          backward_output(tokens, chunk, head, grads);
          rule_.backward_updates(chunk, grads);
          backward_inputs(tokens, chunk, head, grads);
          rule_.backward_state_in_place(chunk, grads);
        }
        backward_keys(tokens, chunk, grads);
        backward_convolution(tokens, chunk, grads, carry);
      }
      add_sums(carry);
    }
    write_sums(task.item, carry);
    for (Index head = 0; grads_.state && head < heads_; ++head)
      views_.write_state(grads.heads[head].state, grads_.state, head);
  }

  void backward_segment(const Task& task, const Carry& carry) {
    start(task.item);
    const Index segment = task.rows.begin;
    const Index last = sizes_.chunks_in(segment) - 1;
    const bool is_first_task = task.rows.end == sizes_.segments();
    recompute(segment);
    for (Index i = last; i >= 0; --i) {
      for (Index head = 0; head < heads_; ++head) {
        select(chunks_[i], head);
        backward_output(sizes_.tokens_of(segment, i), chunks_[i], head, chunk_grads_[i]);
      }
    }
    for (Index head = 0; head < heads_; ++head) {
      schedule_.in_turn(task, head, [&] {
        const Block& carried = carry.states[head];
        if (is_first_task) views_.read_state(others_.grad_final_state, head, carried);
        kit_.read(carried.as_rows(), chunk_grads_[last].heads[head].state);
        for (Index i = last; i >= 0; --i) {
          select(chunks_[i], head);
          rule_.backward_updates(chunks_[i], chunk_grads_[i]);
          rule_.backward_state(chunks_[i], chunk_grads_[i], i > 0 ? chunk_grads_[i - 1].heads[head].state : carried);
        }
        if (segment == 0 && grads_.state) views_.write_state(carried, grads_.state, head);
      });
    }
    for (Index i = last; i >= 0; --i) {
      for (Index head = 0; head < heads_; ++head) {
        select(chunks_[i], head);
        backward_inputs(sizes_.tokens_of(segment, i), chunks_[i], head, chunk_grads_[i]);
      }
      backward_keys(sizes_.tokens_of(segment, i), chunks_[i], chunk_grads_[i]);
    }
    schedule_.in_turn(task, schedule_.turn_of_sums(), [&] {
      if (is_first_task) start_sums(carry);
      for (Index i = last; i >= 0; --i)
        backward_convolution(sizes_.tokens_of(segment, i), chunks_[i], chunk_grads_[i], carry);
      add_sums(carry);
      if (segment == 0) write_sums(task.item, carry);
    });
  }

 private:
  void select(const Chunk& chunk, Index head) {
    rule_.select(chunk, head, inputs_.skip ? views_.skip_of(inputs_.skip, 0, head) : 0);
  }

  // Has the products prefetch the chunk at `first`, if there is one.
  void expect(Index first, std::initializer_list<const View*> views) const {
    kit_.next_rows().clear();
    if (first < 0 || first >= sizes_.length) return;
    for (const View* view : views) {
      if (*view)
        kit_.next_rows().push(views_.rows_of(*view, first), lesser(kChunk, sizes_.length - first), view->shape[2]);
    }
  }

  void start(Index run) {
    views_.select(run);
    convolution_.start(views_.channels_of(inputs_), views_.channels_of(inputs_.history, views_.sequence()),
                       views_.channels_of(inputs_.taps, 0), views_.channels_of(inputs_.bias, 0));
    keys_.channel_decay().start(views_.decay_weights_of(inputs_.decay_weights, 0));
    norm_.start(inputs_.norm_weight.rows());
  }

  // Gives the first chunk the states with which `segment` begins.
  void restore(Index segment) {
    for (Index head = 0; head < heads_; ++head) {
      const Block& state = chunks_[0].heads[head].state;
      if (segment > 0) {
        kit_.read(views_.state_of(call_.saved, head, segment - 1), state);
      } else {
        views_.read_state(inputs_.state, head, state);
      }
    }
  }

  void load(Range tokens, Chunk& chunk, bool with_derivatives) {
    chunk.resize(tokens.size());
    convolution_.forward(tokens, chunk.convolved, with_derivatives ? chunk.derivatives : Block{});
    for (Index head = 0; head < heads_; ++head) {
      Gates& gates = chunk.heads[head].gates;
      for (Index i = 0; i < chunk.count; ++i) {
        if (!sizes_.head.decays_by_channel)
          gates.log_alpha[i] = views_.scalar_of(inputs_.log_decay, tokens.begin + i, head);
        gates.beta[i] = views_.scalar_of(inputs_.beta, tokens.begin + i, head);
      }
    }
    keys_.forward(views_.rows_of(inputs_.channel_decay, tokens.begin), chunk);
  }

  void write_output(Range tokens, const Chunk& chunk, Index head) {
    rule_.output(chunk, norm_.input(chunk.count));
    norm_.forward(chunk.count, views_.rows_of(inputs_.gate, tokens.begin, head),
                  views_.rows_of(others_.output, tokens.begin, head));
  }

  // The state after the chunk goes to `next`, and to the caller where that is asked for.
  void pass_state(Range tokens, const Chunk& chunk, Index head, const Block& next) const {
    const bool is_last = tokens.end == sizes_.length;
    if (is_last && !others_.final_state) return;
    rule_.next_state(chunk, next);
    if (is_last) return views_.write_state(next, others_.final_state, head);
    if (call_.saved && tokens.end % kSavedEvery == 0)
      kit_.write(next, views_.state_of(call_.saved, head, tokens.end / kSavedEvery - 1));
  }

  void recompute(Index segment) {
    const Index first = segment * kSavedEvery;
    const Index count = sizes_.chunks_in(segment);
    restore(segment);
    for (Index i = 0; i < count; ++i) {
      expect(first + (i + 1 < count ? (i + 1) * kChunk : -kSavedEvery),
             {&inputs_.channel_decay, &inputs_.value, &inputs_.key, &inputs_.query});
      load(sizes_.tokens_of(segment, i), chunks_[i], true);
      for (Index head = 0; head < heads_; ++head) {
        select(chunks_[i], head);
        rule_.read(chunks_[i], {0, chunks_[i].readers.rows});
        rule_.update(chunks_[i]);
        if (i + 1 < count) rule_.next_state(chunks_[i], chunks_[i + 1].heads[head].state);
      }
    }
  }

  void backward_output(Range tokens, const Chunk& chunk, Index head, const ChunkGradients& grads) {
    rule_.output(chunk, norm_.input(chunk.count));
    norm_.backward(views_.rows_of(inputs_.gate, tokens.begin, head),
                   views_.rows_of(others_.grad_output, tokens.begin, head),
                   views_.rows_of(grads_.gate, tokens.begin, head), rule_.grad_output(chunk, grads),
                   static_cast<bool>(grads_.norm_weight));
    if (grads_.skip) grad_skips_[head] += rule_.grad_skip(chunk, grads);
  }

  void backward_inputs(Range tokens, const Chunk& chunk, Index head, const ChunkGradients& grads) {
    const Gates gates = rule_.backward_inputs(chunk, grads);
    for (Index i = 0; i < chunk.count; ++i) {
      if (!sizes_.head.decays_by_channel)
        views_.scalar_of(grads_.log_decay, tokens.begin + i, head) = gates.log_alpha[i];
      views_.scalar_of(grads_.beta, tokens.begin + i, head) = gates.beta[i];
    }
  }

  void backward_keys(Range tokens, const Chunk& chunk, const ChunkGradients& grads) const {
    keys_.backward(chunk, rule_.key_gradients(), grads.convolved.down(0, chunk.count),
                   views_.rows_of(grads_.channel_decay, tokens.begin), static_cast<bool>(grads_.decay_weights));
  }

  void backward_convolution(Range tokens, const Chunk& chunk, const ChunkGradients& grads, const Carry& carry) const {
    convolution_.backward(tokens, grads.convolved.down(0, chunk.count), chunk.derivatives, views_.channels_of(grads_),
                          carry.convolution, static_cast<bool>(grads_.taps), static_cast<bool>(grads_.bias));
  }

  void start_sums(const Carry& carry) const {
    convolution_.start_backward(carry.convolution);
    kit_.clear(carry.norm_weight);
    kit_.clear(carry.decay_weights);
    for (Index head = 0; grads_.skip && head < heads_; ++head) views_.skip_of(grads_.skip, views_.sequence(), head) = 0;
  }

  // These gradients are summed over each segment by itself, since in a relay the segments do that side by side.
  void add_sums(const Carry& carry) {
    for (const auto& [part, total] : {std::pair(norm_.grad_weight(), carry.norm_weight),
                                      std::pair(keys_.channel_decay().grad_weights(), carry.decay_weights)}) {
      kit_.add_to(part, total);
      kit_.clear(part);
    }
    for (Index head = 0; grads_.skip && head < heads_; ++head)
      views_.skip_of(grads_.skip, views_.sequence(), head) += std::exchange(grad_skips_[head], 0.0F);
  }

  void write_sums(Index run, const Carry& carry) const {
    const Index sequence = views_.sequence();
    convolution_.finish_backward(carry.convolution, views_.channels_of(grads_.history, sequence),
                                 views_.channels_of(grads_.taps, sequence), views_.channels_of(grads_.bias, sequence));
    if (grads_.decay_weights) kit_.write(carry.decay_weights, views_.decay_weights_of(grads_.decay_weights, sequence));
    if (grads_.norm_weight) kit_.write(carry.norm_weight, grads_.norm_weight.rows().from(run));
  }

  Toolkit kit_;
  const Call& call_;
  const Tensors& inputs_ = call_.inputs;
  const Others& others_;
  const Tensors& grads_ = others_.grads;
  const Sizes& sizes_;
  Index heads_ = sizes_.head.group;
  Schedule& schedule_;
  SliceViews views_{kit_, sizes_, call_.rule};
  Convolution convolution_{kit_};
  Keys keys_{kit_};
  ChunkRule rule_{kit_};
  GatedNorm norm_{kit_, call_.gate, call_.epsilon};
  std::vector<float> grad_skips_;
  std::vector<Chunk> chunks_;
  std::vector<ChunkGradients> chunk_grads_;
};

void run_scans(Runtime& runtime, const Kernels& tier, const Call& call, const Others& others, const Sizes& sizes,
               Direction direction) {
  const bool is_forward = direction == Direction::kForward;
  const Index threads = std::ssize(runtime.plan().threads);
  Schedule schedule(sizes, direction, threads);
  const Queues tasks = schedule.tasks();
  const auto take = schedule.relays() ? (is_forward ? &Scan::forward_segment : &Scan::backward_segment)
                                      : (is_forward ? &Scan::forward_run : &Scan::backward_run);

  // In a relay each run has a carry, and otherwise each worker.
  const Index workers = lesser(std::ssize(tasks[0]), threads + 1);
  const Index carry_count = schedule.relays() ? sizes.runs() : workers;
  Arena for_scan;
  Arena for_carry;
  const Scan counted_scan(tier, call, others, sizes, schedule, for_scan);
  const Carry counted_carry(sizes.head, for_carry);
  const Buffer scratch((workers * for_scan.used() + carry_count * for_carry.used()) * size_of(DType::kF32));
  Arena arena(scratch.as<float>());
  std::deque<Scan> scans;
  std::vector<Carry> carries;
  while (std::ssize(scans) < workers) scans.emplace_back(tier, call, others, sizes, schedule, arena);
  while (std::ssize(carries) < carry_count) carries.emplace_back(sizes.head, arena);

  // For the profile: how often a token is multiplied by a matrix of the state's size.
  const Index products = (is_forward ? 1 : 3) * (sizes.head.corrects ? 3 : 2);
  std::atomic<Index> started = 0;
  const auto drain = [&](Worker& worker) {
    const Index number = started++;
    while (const Task* task = worker.tasks.take()) {
      (scans[number].*take)(*task, carries[schedule.relays() ? task->item : number]);
      worker.work.flops += 2 * products * schedule.tokens_of(*task) * sizes.head.key * sizes.head.values();
    }
  };
  Runtime::Lease(runtime).run(is_forward ? "scan.forward" : "scan.backward", tasks, drain,
                              std::bind_front(&Schedule::estimate, &schedule));
}

}  // namespace

void forward(Runtime& runtime, const Kernels& tier, const Call& call, const View& output, const View& final_state) {
  const Sizes sizes(call);
  sizes.require_values("output", output);
  sizes.require_states("final_state", final_state);
  run_scans(runtime, tier, call, {.output = output, .final_state = final_state}, sizes, Direction::kForward);
}

void backward(Runtime& runtime, const Kernels& tier, const Call& call, const View& grad_output,
              const View& grad_final_state, const Tensors& grads) {
  const Sizes sizes(call);
  require(call.saved || sizes.segments() == 1, "backward needs the states that forward saved");
  sizes.require_tensors(grads, true);
  sizes.require_values("grad_output", grad_output);
  sizes.require_states("grad_final_state", grad_final_state);
  run_scans(runtime, tier, call, {.grad_output = grad_output, .grad_final_state = grad_final_state, .grads = grads},
            sizes, Direction::kBackward);
}

}  // namespace kt::scan
