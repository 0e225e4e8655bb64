#pragma once

#include <cstddef>
#include <memory>

#include "base/pages.h"

namespace kt {

// Uninitialised memory, aligned to a cache line, that the next step gets again. First touch of fresh pages runs at a
// thirtieth of the speed of a read on a virtual machine, so everything that a step allocates comes from here.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Index bytes);

  template <class T>
  T* as() const {
    return static_cast<T*>(memory_.get());
  }

 private:
  std::shared_ptr<void> memory_;
};

// Bytes of large buffers. Small ones come from the C allocator and are not counted.
struct RecycledMemory {
  Index live = 0;
  Index peak = 0;
  Index cached = 0;
};

RecycledMemory recycled_memory();

// Returns the cached memory to the system and restarts the peak.
void release_recycled_memory();

}  // namespace kt
