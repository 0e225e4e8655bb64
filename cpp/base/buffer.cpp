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

// Most recently used first. It is never destroyed, since tensors can outlive static destructors.
PagesList& cached() {
  static auto* const blocks = new PagesList;
  return *blocks;
}

RecycledMemory totals;

void move_out(PagesList::iterator block, PagesList& to) {
  totals.cached -= block->bytes();
  to.splice(to.end(), cached(), block);
}

// The smallest block that fits and wastes less than half; among equals, the one used last. Many tensors are just twice
// as large as others, and a saved one would otherwise hold the block that the next layer needs again.
PagesList reuse(Index bytes) {
  PagesList taken;
  const auto lock = lock_globals();
  auto best = cached().end();
  for (auto block = cached().begin(); block != cached().end(); ++block) {
    const bool fits = block->bytes() >= bytes && block->bytes() < 2 * bytes;
    if (fits && (best == cached().end() || block->bytes() < best->bytes())) best = block;
  }
  if (best != cached().end()) move_out(best, taken);
  return taken;
}

// A new block replaces one that it can stand in for. Beyond that, the oldest go when the total passes twice the
// peak: a step's saved states and its gradients each reach the peak, at different times and in different sizes.
void evict_for(Index bytes) {
  PagesList evicted;
  const auto lock = lock_globals();
  const auto outgrown = std::ranges::find_if(
      cached(), [bytes](const Pages& block) { return block.bytes() < bytes && block.bytes() > bytes * 2 / 3; });
  if (outgrown != cached().end()) move_out(outgrown, evicted);
  const Index live = totals.live + bytes;
  while (!cached().empty() && live + totals.cached > 2 * std::max(totals.peak, live)) {
    move_out(std::prev(cached().end()), evicted);
  }
}

// The cache yields before a step is refused.
void make_room(Index bytes) {
  constexpr const char* kPurpose = "a step's tensors";
  try {
    require_memory(kPurpose, bytes);
  } catch (const OutOfMemory&) {
    release_recycled_memory();
    require_memory(kPurpose, bytes);
  }
}

// A block that goes back to the cache after its use.
struct Loan {
  explicit Loan(Index bytes) : block(reuse(bytes)) {
    if (block.empty()) {
      evict_for(bytes);
      make_room(bytes);
      // An eighth of an octave of headroom serves the slightly longer batch that comes next.
      block.emplace_back(round_up(bytes, static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(bytes))) / 8));
    }
    const auto lock = lock_globals();
    totals.live += block.front().bytes();
    totals.peak = std::max(totals.peak, totals.live);
  }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() {
    const auto lock = lock_globals();
    totals.live -= block.front().bytes();
    totals.cached += block.front().bytes();
    cached().splice(cached().begin(), block);
  }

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

RecycledMemory recycled_memory() {
  const auto lock = lock_globals();
  return totals;
}

void release_recycled_memory() {
  PagesList released;
  const auto lock = lock_globals();
  released.swap(cached());
  totals = {totals.live, totals.live, 0};
}

}  // namespace kt
