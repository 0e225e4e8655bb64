#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <thread>
#include <vector>

#include "runtime/cpu_set.h"
#include "runtime/host_team.h"
#include "runtime/placement.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace kt {

// The pinned threads of all pools, forked and joined together.
//
// The caller works too. It stands in for the thread whose CPU it is on, so it needs no pinning and no wake-up. A job
// waits only for threads that have joined it, so one that the system has not scheduled delays nobody. A host
// team of the same size stands in for all of them.
class Team {
 public:
  // `worker` is below worker_count() and is not in use by another thread. A job must not throw, and must leave no work
  // undone when it returns: other threads may never call it.
  using Job = std::function<void(int worker, int pool)>;

  explicit Team(PoolPlan plan) : plan_(std::move(plan)) {
    if (plan_.threads.size() == 1) return;
    try {
      for (int index = 0; index < std::ssize(plan_.threads); ++index) {
        std::thread& thread = threads_.emplace_back(&Team::serve, this, index);
        pthread_setname_np(thread.native_handle(), "kt-moe");
        if (plan_.pin) pin(thread.native_handle(), plan_.threads[index]);
      }
    } catch (...) {
      stop();
      throw;
    }
  }

  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team() { stop(); }

  // One more than the threads: the last is the caller's.
  int worker_count() const { return static_cast<int>(plan_.threads.size()) + 1; }

  // One call at a time. With `alone`, the job is too small to share.
  void run(const Job& job, bool alone = false) {
    const int caller = worker_count() - 1;
    if (alone || threads_.empty()) {
      run_in_float_mode(job, caller, 0);
      return;
    }
    const int index = index_of_caller();
    if (!plan_.oversubscribed && host_.has(static_cast<int>(threads_.size()))) {
      return host_.run([&](int number) {
        if (number == 0) return run_in_float_mode(job, caller, plan_.threads[index].pool);
        stand_in(job, number == index ? 0 : number);
      });
    }
    job_ = &job;
    const int index_before = caller_index_.exchange(index);
    open_ = true;
    ++jobs_started_;
    if (index_before != index) caller_index_.notify_all();
    jobs_started_.notify_all();
    run_in_float_mode(job, caller, plan_.threads[index].pool);
    open_ = false;
    for (int inside = inside_; inside != 0;) inside = await_change(inside_, inside);
  }

 private:
  // Long enough to bridge two stages, short enough not to take cores from the rest of the model.
  static constexpr std::chrono::microseconds kSpinTime{150};

#ifdef __x86_64__

  static void relax() { _mm_pause(); }

  // Every thread computes in one mode, whatever the caller's is: round to nearest, denormals flushed as BF16 hardware
  // does.
  static void run_in_float_mode(const Job& job, int worker, int pool) {
    constexpr unsigned kMaskedAndFlushing = 0x9fc0;
    const unsigned before = _mm_getcsr();
    _mm_setcsr(kMaskedAndFlushing);
    job(worker, pool);
    _mm_setcsr(before);
  }

#elif defined(__aarch64__)

  static void relax() { asm volatile("yield"); }

  static void run_in_float_mode(const Job& job, int worker, int pool) {
    constexpr std::uint64_t kFlushing = std::uint64_t{1} << 24;
    std::uint64_t before = 0;
    asm volatile("mrs %0, fpcr\n msr fpcr, %1" : "=&r"(before) : "r"(kFlushing) : "memory");
    job(worker, pool);
    asm volatile("msr fpcr, %0" ::"r"(before) : "memory");
  }

#else

  static void relax() {}
  static void run_in_float_mode(const Job& job, int worker, int pool) { job(worker, pool); }

#endif

  static void pin(pthread_t thread, const Affinity& affinity) {
    CpuSet mask;
    for (const int cpu : affinity.cpus) mask.insert(cpu);
    if (const int error = pthread_setaffinity_np(thread, CpuSet::kBytes, mask.get()); error != 0) {
      warn_binding_refused("threads to CPUs", error);
    }
  }

  static bool includes_cpu(const Affinity& affinity, int cpu) {
    return std::ranges::find(affinity.cpus, cpu) != affinity.cpus.end();
  }

  void serve(int index) {
    int seen = 0;
    while (true) {
      seen = await_change(jobs_started_, seen);
      caller_index_.wait(index);
      if (stopping_) return;
      ++inside_;
      if (open_ && caller_index_ != index) run_in_float_mode(*job_, index, plan_.threads[index].pool);
      if (--inside_ == 0) inside_.notify_one();
    }
  }

  // A thread that is elsewhere moves to the place of the one that it stands in for, and then tends to stay there.
  void stand_in(const Job& job, int index) const {
    const Affinity& affinity = plan_.threads[index];
    if (plan_.pin && !includes_cpu(affinity, sched_getcpu())) {
      CpuSet before;
      if (sched_getaffinity(0, CpuSet::kBytes, before.get()) == 0) {
        pin(pthread_self(), affinity);
        sched_setaffinity(0, CpuSet::kBytes, before.get());
      }
    }
    run_in_float_mode(job, index, affinity.pool);
  }

  void stop() {
    stopping_ = true;
    caller_index_ = -1;
    caller_index_.notify_all();
    ++jobs_started_;
    jobs_started_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  int index_of_caller() const {
    const int cpu = sched_getcpu();
    const auto index =
        std::ranges::find_if(plan_.threads, [cpu](const Affinity& one) { return includes_cpu(one, cpu); });
    return index == plan_.threads.end() ? 0 : static_cast<int>(index - plan_.threads.begin());
  }

  int await_change(const std::atomic<int>& word, int old) const {
    if (!plan_.oversubscribed) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (word.load(std::memory_order_relaxed) == old && std::chrono::steady_clock::now() < deadline) relax();
    }
    word.wait(old);
    return word;
  }

  PoolPlan plan_;
  HostTeam host_;
  const Job* job_ = nullptr;
  alignas(kCacheLine) std::atomic<int> jobs_started_ = 0;
  std::atomic<int> caller_index_ = -1;
  std::atomic<bool> stopping_ = false;
  alignas(kCacheLine) std::atomic<int> inside_ = 0;
  std::atomic<bool> open_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace kt
