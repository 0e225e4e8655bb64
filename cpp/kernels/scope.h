#pragma once

#include "kernels/table.h"

namespace kt {

// Held by a thread while it multiplies. The thread may be the caller's, whose other libraries count on their own tile
// configuration still being there.
class KernelScope {
 public:
  explicit KernelScope(const Kernels& kernels) : kernels_(kernels) {
    if (kernels_.enter != nullptr) kernels_.enter(found_);
  }
  KernelScope(const KernelScope&) = delete;
  KernelScope& operator=(const KernelScope&) = delete;
  ~KernelScope() {
    if (kernels_.leave != nullptr) kernels_.leave(found_);
  }

 private:
  ThreadState found_{};
  const Kernels& kernels_;
};

}  // namespace kt
