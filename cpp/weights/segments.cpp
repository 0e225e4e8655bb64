// Packed weights as plain bytes, to write to a file and to map from one.
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "weights/store.h"

namespace kt {
namespace {

void require_system(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), "the packed file cannot be mapped");
}

}  // namespace

std::vector<std::span<const std::byte>> WeightStore::segments() const {
  require_packed();
  std::vector<std::span<const std::byte>> result;
  result.reserve(slot_.size() + 1);
  for (int pool = 0; pool < layout_.slice_count(); ++pool)
    result.emplace_back(slot_[pool].data(), layout_.slice_bytes(pool));
  result.push_back(std::as_bytes(std::span(biases_)));
  return result;
}

void WeightStore::map(int file, std::span<const Index> offsets) {
  const auto lock = lock_for_writing();
  const auto parts = segments();
  require(offsets.size() == parts.size(), "these weights have ", parts.size(), " segments, not ", offsets.size());
  struct stat status{};
  require_system(fstat(file, &status) == 0);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    require(offsets[i] >= 0 && offsets[i] % sysconf(_SC_PAGESIZE) == 0, "segment ", i, " does not begin on a page");
    require(offsets[i] <= status.st_size - std::ssize(parts[i]), "the packed file ends within segment ", i);
  }

  mark_all_stored(false);  // in case the system refuses halfway
  for (std::size_t i = 0; i < slot_.size(); ++i) {
    std::byte* const pages = slot_[i].data();
    require_system(mmap(pages, parts[i].size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, file, offsets[i]) !=
                   MAP_FAILED);
    madvise(pages, parts[i].size(), MADV_HUGEPAGE);
  }
  const Index bias_bytes = std::ssize(parts.back());
  require_system(pread(file, biases_.data(), bias_bytes, offsets.back()) == bias_bytes);
  mark_all_stored(true);
}

}  // namespace kt
