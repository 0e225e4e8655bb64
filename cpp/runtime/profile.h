#pragma once

#include <map>
#include <string>

#include "base/range.h"

namespace kt {

// Counted where the work is issued, padding included.
struct Work {
  Index flops = 0;
  Index weight_bytes = 0;

  Work& operator+=(const Work& other) {
    flops += other.flops;
    weight_bytes += other.weight_bytes;
    return *this;
  }
};

struct StageProfile {
  Index calls = 0;
  double seconds = 0;
  Work work;
};

struct Profile {
  std::map<std::string, StageProfile> stages;
  Index scratch_bytes = 0;  // the most that one call used of one pool's scratch
};

// One profile for the whole process. While it is off no clock is read and no lock is taken.
void start_profile();
Profile stop_profile();

}  // namespace kt
