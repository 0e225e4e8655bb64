#include "base/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

#include "base/error.h"
#include "base/process.h"

namespace kt {

Pages::Pages(Index bytes) : bytes_(round_up(bytes, sysconf(_SC_PAGESIZE))) {
  constexpr Index kHugePage = Index{2} << 20;
  if (bytes_ == 0) return;
  const Index slack = bytes_ >= kHugePage ? kHugePage : 0;
  void* mapped = mmap(nullptr, bytes_ + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    throw OutOfMemory(
        concat("the system refused to map ", bytes_ >> 20, " MiB, with ", available_memory() >> 20, " MiB available"));
  }
  data_ = static_cast<std::byte*>(mapped);
  if (slack == 0) return;
  const auto address = static_cast<Index>(reinterpret_cast<std::uintptr_t>(mapped));
  const Index head = round_up(address, kHugePage) - address;
  if (head > 0) munmap(data_, head);
  data_ += head;
  munmap(data_ + bytes_, slack - head);
  madvise(data_, bytes_, MADV_HUGEPAGE);
}

Pages::~Pages() {
  if (data_ != nullptr) munmap(data_, bytes_);
}

}  // namespace kt
