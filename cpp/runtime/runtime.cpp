#include "runtime/runtime.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <optional>
#include <stdexcept>
#include <tuple>

#include "base/process.h"
#include "runtime/team.h"

namespace kt {
namespace {

std::atomic<bool> is_profiling = false;
Profile profile;  // guarded by lock_globals()
thread_local std::unique_ptr<Runtime> own_loader;

PoolPlan plan_of_caller() { return {.pools = {Pool{{}, 1}}, .threads = {Affinity{}}, .pin = false}; }

}  // namespace

void start_profile() {
  const auto lock = lock_globals();
  if (is_profiling.exchange(true)) throw std::runtime_error("a profile is already being recorded");
  profile = {};
}

Profile stop_profile() {
  const auto lock = lock_globals();
  is_profiling = false;
  return std::exchange(profile, {});
}

struct Runtime::State {
  int generation = fork_generation();
  std::mutex in_use;
  std::optional<Team> team;
  std::vector<Pages> pool_scratch;  // the last is that of kAllPools
  std::vector<Pages> worker_scratch;
};

std::shared_ptr<Runtime> Runtime::get(const Placement& placement) {
  PoolPlan plan = plan_pools(discover_machine(), placement);
  std::vector<std::shared_ptr<Runtime>> alive;  // outlives the lock: the last owner joins threads
  const auto lock = lock_globals();
  static std::vector<std::weak_ptr<Runtime>> known;
  for (const auto& entry : known) {
    if (auto runtime = entry.lock()) alive.push_back(std::move(runtime));
  }
  const auto same = std::ranges::find(alive, plan, &Runtime::plan);
  if (same != alive.end()) return *same;
  alive.push_back(std::make_shared<Runtime>(std::move(plan)));
  known.assign(alive.begin(), alive.end());
  return alive.back();
}

Runtime::Runtime(PoolPlan plan, Simulator simulator)
    : plan_(std::move(plan)), simulator_(std::move(simulator)), state_(std::make_unique<State>()) {}

// A parent's state is abandoned, here and in state(): its threads do not exist in a child, and its mutex may be held.
Runtime::~Runtime() {
  if (state_->generation != fork_generation()) std::ignore = state_.release();
}

Runtime::State& Runtime::state() {
  const auto lock = lock_globals();
  if (state_->generation != fork_generation()) {
    std::ignore = std::exchange(state_, std::make_unique<State>()).release();
  }
  return *state_;
}

void Runtime::load_alone() {
  own_loader = std::make_unique<Runtime>(plan_of_caller());
  HostTeam::do_without();
}

bool Runtime::loads_alone() { return own_loader != nullptr; }

Runtime& Runtime::loader() {
  if (own_loader) return *own_loader;
  const auto lock = lock_globals();
  if (!loader_) loader_ = std::make_unique<Runtime>(plan_);
  return *loader_;
}

Pages Runtime::allocate(int pool, Index bytes) const {
  Pages pages(bytes);
  if (plan_.pin) bind_memory(pages, plan_.nodes_of(pool));
  return pages;
}

Runtime::Lease::Lease(Runtime& runtime) : runtime_(runtime), state_(runtime.state()), lock_(state_.in_use) {
  if (state_.team) return;
  const std::size_t pools = plan().pools.size();
  state_.pool_scratch.resize(pools > 1 ? pools + 1 : 1);
  while (state_.worker_scratch.size() <= plan().threads.size()) state_.worker_scratch.emplace_back(kWorkerScratchBytes);
  state_.team.emplace(runtime.simulator_ ? plan_of_caller() : plan());
}

std::byte* Runtime::Lease::scratch(int pool, Index bytes) {
  Pages& pages = pool == kAllPools ? state_.pool_scratch.back() : state_.pool_scratch[pool];
  if (pages.bytes() < bytes) {
    pages = Pages();
    require_memory("scratch", bytes);
    pages = runtime_.allocate(pool, bytes + bytes / 4);
  }
  if (is_profiling) {
    const auto lock = lock_globals();
    profile.scratch_bytes = std::max(profile.scratch_bytes, bytes);
  }
  return pages.data();
}

void Runtime::Lease::run(const char* stage, const Queues& queues, const std::function<void(Worker&)>& body,
                         const Estimate& estimate) {
  using Clock = std::chrono::steady_clock;
  std::size_t tasks = 0;
  for (const auto& queue : queues) tasks += queue.size();
  if (tasks == 0 || (runtime_.simulator_ && !runtime_.simulator_(stage, queues, estimate))) return;

  const bool profiling = is_profiling;
  const auto start = profiling ? Clock::now() : Clock::time_point();
  std::vector<Work> work(profiling ? state_.worker_scratch.size() : 0);
  Dispatcher dispatcher(queues);
  const auto job = [&](int index, int pool) {
    Worker worker{TaskStream(dispatcher, pool), state_.worker_scratch[index].data()};
    if (worker.tasks.peek() != nullptr) body(worker);
    if (profiling) work[index] += worker.work;
  };
  state_.team->run(std::cref(job), tasks == 1);  // NOLINT(bugprone-unchecked-optional-access): set by the constructor
  if (!profiling) return;
  const auto lock = lock_globals();
  StageProfile& totals = profile.stages[stage];
  ++totals.calls;
  totals.seconds += std::chrono::duration<double>(Clock::now() - start).count();
  for (const Work& part : work) totals.work += part;
}

void Runtime::Lease::for_each(const char* stage, const Queues& queues, const std::function<void(const Task&)>& body,
                              const Estimate& estimate) {
  const auto drain = [&body](Worker& worker) {
    while (const Task* task = worker.tasks.take()) body(*task);
  };
  run(stage, queues, drain, estimate);
}

}  // namespace kt
