#pragma once

#include <cstddef>

#include "base/range.h"

namespace kt {

// Equally spaced blocks of packed weights.
struct Blocks {
  const std::byte* first = nullptr;
  Index stride = 0;
  Index bytes = 0;  // of each
  Index count = 0;

  template <class T>
  KT_INLINE const T* at(Index block) const {
    return reinterpret_cast<const T*>(first + block * stride);
  }
};

// Spreads the fetch of the next weights evenly over the work on the current ones, so that memory and arithmetic
// overlap.
//
// A kernel makes some passes over its weights. It asks for one run for each block in each pass, and prefetches at
// `address + i * step` for i below kSteps while it works on that block.
class Prefetcher {
 public:
  static constexpr Index kSteps = 32;

  struct Run {
    const std::byte* address;
    Index step;  // above a cache line, the lines in between are wanted too
  };

  KT_INLINE Prefetcher() = default;

  // `streams` blocks take turns to give a run.
  KT_INLINE Prefetcher(const Blocks& next, Index runs, Index streams = 1) : next_(next), streams_(streams) {
    if (next.count == 0) return;
    const Index runs_per_block = runs > next.count ? runs / next.count : 1;
    step_ = ceil_div(next.bytes, runs_per_block * kSteps);
  }

  // The same pace for other blocks.
  KT_INLINE Prefetcher of(const Blocks& next) const {
    Prefetcher other = *this;
    other.next_ = next;
    return other;
  }

  KT_INLINE Index step() const { return step_; }
  KT_INLINE bool is_done() const { return next_.count == 0; }

  KT_INLINE Run next_run() {
    if (is_done()) return {reinterpret_cast<const std::byte*>(this), 0};
    const Run run{next_.first + turn_ * next_.stride + offset_, step_};
    if (++turn_ < lesser(streams_, next_.count)) return run;
    offset_ += step_ * kSteps;
    if (offset_ >= next_.bytes) {
      offset_ = 0;
      next_.count -= turn_;
      if (next_.count > 0) next_.first += turn_ * next_.stride;
    }
    turn_ = 0;
    return run;
  }

 private:
  Blocks next_;
  Index streams_ = 1;
  Index turn_ = 0;
  Index offset_ = 0;
  Index step_ = 0;
};

// To GCC a prefetch has no effect, and it deletes a loop that does nothing else.
template <int Locality>
KT_INLINE void prefetch_line(const void* address) {
  __builtin_prefetch(address, 0, Locality);
  asm volatile("");
}

KT_INLINE void prefetch_to_l1(const void* address) { prefetch_line<3>(address); }
KT_INLINE void prefetch_to_l2(const void* address) { prefetch_line<2>(address); }

// Scattered cache lines that will be needed after the present product. Its tiles fetch a few at a time.
class LineQueue {
 public:
  KT_INLINE void push(const void* line) {
    if (end_ - next_ == kCapacity) fetch(1);
    lines_[end_++ % kCapacity] = line;
  }

  KT_INLINE void fetch(std::size_t count) {
    const std::size_t end = end_ - next_ < count ? end_ : next_ + count;
    for (std::size_t i = next_; i < end; ++i) prefetch_to_l1(lines_[i % kCapacity]);
    next_ = end;
  }

  KT_INLINE std::size_t size() const { return end_ - next_; }

 private:
  static constexpr std::size_t kCapacity = 2048;

  std::size_t next_ = 0;
  std::size_t end_ = 0;
  const void* lines_[kCapacity];
};

// Spreads one run of the prefetcher over `Times` calls, without a branch. A call must stand for at most a cache line.
template <Index Times>
class Pacer {
 public:
  KT_INLINE explicit Pacer(Prefetcher& prefetcher) : run_(prefetcher.next_run()) {
    run_.step = ceil_div(run_.step * Prefetcher::kSteps, Times);
  }

  KT_INLINE void fetch(int times = 1) {
    _Pragma("GCC unroll 4") for (int i = 0; i < times; ++i, run_.address += run_.step) prefetch_to_l2(run_.address);
  }

 private:
  Prefetcher::Run run_;
};

}  // namespace kt
