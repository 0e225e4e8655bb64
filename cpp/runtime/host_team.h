// The OpenMP threads of the program around us. PyTorch's spin for milliseconds after each of its ops, on the cores that
// our own threads would need, so a job is better off running on them.
#pragma once

#include <functional>

namespace kt {

// Teams that are made afterwards may use them.
void allow_host_team();

class HostTeam {
 public:
  // Looks for a runtime that is loaded already. We link none.
  HostTeam();

  // Whether the calling thread has a team of this size that is idle, and free to move.
  bool has(int threads) const;

  // Calls `body(number)` on each of the team's threads. The caller's number is 0.
  void run(const std::function<void(int)>& body) const;

 private:
  void (*parallel_)(void (*)(void*), void*, unsigned, unsigned) = nullptr;
  int (*max_threads_)() = nullptr;
  int (*thread_number_)() = nullptr;
  int (*in_parallel_)() = nullptr;
  int (*binding_)() = nullptr;
};

}  // namespace kt
