#include "base/buffer.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <list>
#include <new>

#include "base/error.h"
#include "base/process.h"

namespace kt {
namespace {

constexpr Index kSmallestRecycled = Index{32} << 10;

// A list, so that a block changes hands without allocating, and is unmapped after the lock is released.
using PagesList = std::list<Pages>;

class Recycler {
 public:
  PagesList take(Index bytes) {
    PagesList taken = reuse(bytes);
    if (taken.empty()) {
      evict_for(bytes);
      make_room(bytes);
      // An eighth of an octave of headroom serves the slightly longer batch that comes next.
      taken.emplace_back(round_up(bytes, static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(bytes))) / 8));
    }
    const auto lock = lock_globals();
    totals_.live += taken.front().bytes();
    totals_.peak = std::max(totals_.peak, totals_.live);
    return taken;
  }

  void give_back(PagesList& block) {
    const auto lock = lock_globals();
    totals_.live -= block.front().bytes();
    totals_.cached += block.front().bytes();
    cached_.splice(cached_.begin(), block);
  }

  RecycledMemory totals() const {
    const auto lock = lock_globals();
    return totals_;
  }

  void release() {
    PagesList released;
    const auto lock = lock_globals();
    released.swap(cached_);
    totals_ = {totals_.live, totals_.live, 0};
  }

 private:
  // The cache yields before a step is refused.
  void make_room(Index bytes) {
    constexpr const char* kPurpose = "a step's tensors";
    try {
      require_memory(kPurpose, bytes);
    } catch (const OutOfMemory&) {
      release();
      require_memory(kPurpose, bytes);
    }
  }

  void move_out(PagesList::iterator block, PagesList& to) {
    totals_.cached -= block->bytes();
    to.splice(to.end(), cached_, block);
  }

  // The smallest block that fits without wasting more than half; among equals, the one used last.
  PagesList reuse(Index bytes) {
    PagesList taken;
    const auto lock = lock_globals();
    auto best = cached_.end();
    for (auto block = cached_.begin(); block != cached_.end(); ++block) {
      const bool fits = block->bytes() >= bytes && block->bytes() <= 2 * bytes;
      if (fits && (best == cached_.end() || block->bytes() < best->bytes())) best = block;
    }
    if (best != cached_.end()) move_out(best, taken);
    return taken;
  }

  // A new block replaces one that it can stand in for. Beyond that, the oldest go when the total passes twice the
  // peak: a step's saved states and its gradients each reach the peak, at different times and in different sizes.
  void evict_for(Index bytes) {
    PagesList evicted;
    const auto lock = lock_globals();
    const auto outgrown = std::ranges::find_if(
        cached_, [bytes](const Pages& block) { return block.bytes() < bytes && block.bytes() > bytes * 2 / 3; });
    if (outgrown != cached_.end()) move_out(outgrown, evicted);
    const Index live = totals_.live + bytes;
    while (!cached_.empty() && live + totals_.cached > 2 * std::max(totals_.peak, live)) {
      move_out(std::prev(cached_.end()), evicted);
    }
  }

  PagesList cached_;  // most recently used first
  RecycledMemory totals_;
};

// Never destroyed: tensors can outlive static destructors.
Recycler& recycler() {
  static auto* const instance = new Recycler;
  return *instance;
}

struct Loan {
  explicit Loan(Index bytes) : block(recycler().take(bytes)) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() { recycler().give_back(block); }

  PagesList block;
};

}  // namespace

Buffer::Buffer(Index bytes) {
  if (bytes < kSmallestRecycled) {
    static constexpr std::align_val_t kAlignment{kCacheLine};
    memory_ = {::operator new(bytes, kAlignment), [](void* memory) { ::operator delete(memory, kAlignment); }};
  } else {
    const auto loan = std::make_shared<Loan>(bytes);
    memory_ = {loan, loan->block.front().data()};
  }
}

RecycledMemory recycled_memory() { return recycler().totals(); }

void release_recycled_memory() { recycler().release(); }

}  // namespace kt
