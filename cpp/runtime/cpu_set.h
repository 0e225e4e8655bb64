#pragma once

#include <sched.h>

#include <array>
#include <cstddef>

namespace kt {

// An affinity mask for as many CPUs as Linux supports; cpu_set_t stops at 1024.
class CpuSet {
 public:
  static constexpr int kCapacity = 8192;
  static constexpr std::size_t kBytes = kCapacity / 8;

  void insert(int cpu) { CPU_SET_S(cpu, kBytes, sets_.data()); }
  bool contains(int cpu) const { return CPU_ISSET_S(cpu, kBytes, sets_.data()); }
  cpu_set_t* get() { return sets_.data(); }

 private:
  std::array<cpu_set_t, kBytes / sizeof(cpu_set_t)> sets_{};
};

}  // namespace kt
