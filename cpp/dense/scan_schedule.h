// How the runs of a scan are shared out. A run is one slice of one sequence.
//
// Usually a task is a whole run. If that would leave many threads idle, the runs are relayed: a task is then one
// segment of kSavedEvery tokens. Most of a segment's work needs no other segment. For the rest, the segments of a run
// take turns, separately for each value head's state and for the sums of backward. Both ways do the same arithmetic.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "dense/scan_sizes.h"
#include "quant/matrix.h"

namespace kt::scan {

class Schedule {
 public:
  Schedule(const Sizes& sizes, Direction direction, Index threads)
      : sizes_(sizes),
        is_forward_(direction == Direction::kForward),
        relays_(sizes.segments() > 1 && 4 * sizes.runs() < 3 * round_up(sizes.runs(), threads)),
        passes_(relays_ ? sizes.runs() * (sizes.head.group + 1) : 0) {}

  bool relays() const { return relays_; }

  // A task's `item` is its run, and its `rows` are its segments.
  Queues tasks() const {
    const Index segments = sizes_.segments();
    const Index each = relays_ ? 1 : segments;
    Queues queues(1);
    for (Index done = 0; done < segments; done += each) {
      const Index first = is_forward_ ? done : segments - done - each;
      for (Index run = 0; run < sizes_.runs(); ++run) queues[0].push_back({.item = run, .rows = {first, first + each}});
    }
    return queues;
  }

  // The turns of the value heads have their numbers, and this one follows.
  Index turn_of_sums() const { return sizes_.head.group; }

  // The segments that it waits for came earlier in the queue, so other threads are running them.
  void in_turn(const Task& task, Index turn, const auto& body) {
    std::atomic<Index>& passes = passes_[number_of(task, turn)];
    const Index place = is_forward_ ? task.rows.begin : sizes_.segments() - task.rows.end;
    while (passes.load(std::memory_order_acquire) != place) std::this_thread::yield();
    body();
    passes.store(place + 1, std::memory_order_release);
  }

  Index tokens_of(const Task& task) const {
    return lesser(task.rows.end * kSavedEvery, sizes_.length) - task.rows.begin * kSavedEvery;
  }

  void estimate(const Task& task, std::vector<Effort>& pieces) const {
    // These are multiply-adds for one token. An activation or a norm counts as kPointwise of them for each value.
    constexpr Index kPointwise = 16;
    const HeadShape& head = sizes_.head;
    const Index readers = head.corrects ? 2 : 1;
    const Index state = head.key * head.value;
    const Index pairs = kChunk * head.value;
    const Index convolution = (head.taps + kPointwise) * head.channels();
    const Index keys = readers * kChunk * head.key;
    const Index recurrence = readers * state + pairs / 2;
    const Index output = state + pairs + 2 * kPointwise * head.value;
    const auto add = [&](Index multiply_adds, Index values, Index turn = Effort::kNoTurn) {
      pieces.push_back({4 * multiply_adds * tokens_of(task), 2 * values * tokens_of(task),
                        turn == Effort::kNoTurn ? turn : number_of(task, turn)});
    };
    const auto turn = [this](Index number) { return relays_ ? number : Effort::kNoTurn; };
    add(convolution + keys + (is_forward_ ? 0 : head.group * (recurrence + output)), head.channels());
    for (Index i = 0; i < head.group; ++i) add(recurrence + (is_forward_ ? 0 : state + pairs), 0, turn(i));
    if (is_forward_) return add(head.group * output, 2 * head.values());
    add(2 * keys + head.group * ((readers + 1) * state + readers * pairs), 3 * head.values());
    add(convolution, head.channels(), turn(turn_of_sums()));
  }

 private:
  Index number_of(const Task& task, Index turn) const { return task.item * (sizes_.head.group + 1) + turn; }

  const Sizes& sizes_;
  bool is_forward_;
  bool relays_;
  std::vector<std::atomic<Index>> passes_;  // for each run and turn, the segments that have had it
};

}  // namespace kt::scan
