#pragma once

#include "base/pages.h"
#include "kernels/table.h"

namespace kt::amx {

// A prefetch holds one of L1's few fill buffers until its line arrives, and tile loads need them all. With this many
// streams of addresses, L2's own prefetcher runs ahead, and most lines are there already.
inline constexpr Index kStreams = 4;

// Spreads a product's share of the prefetching over its steps, with kStreams runs side by side.
class StepPacer {
 public:
  KT_INLINE StepPacer(const PanelProduct& product, Prefetcher& prefetcher, Index passes, Index steps)
      : prefetcher_(prefetcher),
        queue_(product.queue),
        run_bytes_(round_up(prefetcher.step() * Prefetcher::kSteps, kCacheLine)),
        runs_left_(passes * ceil_div(product.depth, kPanel)),
        pace_(ceil_div(ceil_div(runs_left_, kStreams) * run_bytes_, steps)),
        queue_pace_(ceil_div(runs_left_ * product.queue_pace, steps)),
        offset_(run_bytes_),
        due_(run_bytes_) {}

  KT_INLINE void step() {
    if (queue_pace_ > 0) queue_->fetch(queue_pace_);
    for (due_ += pace_; offset_ < due_; offset_ += kCacheLine) {
      if (offset_ >= run_bytes_ && !take_runs()) return;
      _Pragma("GCC unroll 8") for (const std::byte* run : runs_) prefetch_to_l2(run + offset_);
    }
  }

 private:
  // Where too few are left, the first stands in for the others.
  KT_INLINE bool take_runs() {
    Index taken = 0;
    for (; taken < kStreams && runs_left_ > 0 && !prefetcher_.is_done(); ++taken, --runs_left_)
      runs_[taken] = prefetcher_.next_run().address;
    for (Index i = taken; i < kStreams; ++i) runs_[i] = runs_[0];
    due_ -= run_bytes_;
    offset_ = 0;
    if (taken == 0) due_ = pace_ = 0;
    return taken > 0;
  }

  Prefetcher& prefetcher_;
  LineQueue* queue_;
  Index run_bytes_;
  Index runs_left_;
  Index pace_;  // bytes of each run in a step
  Index queue_pace_;
  Index offset_;
  Index due_;
  const std::byte* runs_[kStreams] = {};
};

}  // namespace kt::amx
