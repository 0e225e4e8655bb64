#include "runtime/profile.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/error.h"
#include "base/process.h"

namespace kt {
namespace {

std::atomic<bool> profiling = false;
Profile current;

}  // namespace

void start_profile() {
  const auto lock = lock_globals();
  if (profiling.exchange(true)) throw std::runtime_error("a profile is already being recorded");
  current = {};
}

Profile stop_profile() {
  const auto lock = lock_globals();
  profiling = false;
  return std::exchange(current, {});
}

bool is_profiling() { return profiling.load(std::memory_order_relaxed); }

void record_stage(const char* stage, double seconds, const Work& work) {
  const auto lock = lock_globals();
  StageProfile& profile = current.stages[stage];
  ++profile.calls;
  profile.seconds += seconds;
  profile.work += work;
}

void record_scratch(Index bytes) {
  const auto lock = lock_globals();
  current.scratch_bytes = std::max(current.scratch_bytes, bytes);
}

}  // namespace kt
