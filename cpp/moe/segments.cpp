// Packed weights as plain bytes, to write to a file and to map from one.
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "moe/expert_weights.h"

namespace kt {
namespace {

void require_system(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), "the packed file cannot be mapped");
}

}  // namespace

std::vector<std::span<const std::byte>> ExpertWeights::segments() const {
  require_packed();
  std::vector<std::span<const std::byte>> result;
  result.reserve(slices_.size() + 1);
  for (const Slice& slice : slices_) result.emplace_back(slice.memory.data(), slice.memory.bytes());
  result.push_back(std::as_bytes(std::span(biases_)));
  return result;
}

std::vector<std::pair<Index, Index>> ExpertWeights::runs(int pool) const {
  require(pool >= 0 && pool < slice_count(), "there is no slice ", pool);
  std::vector<std::pair<Index, Index>> result;
  for (const Projection projection : shape_.projections()) {
    const Matrix matrix = layout(slice_panels(pool), projection);
    const Index gap = matrix.gap_bytes();
    const Index count = gap > 0 ? matrix.out_blocks().size() : 1;
    result.insert(result.end(), count, {matrix.bytes() / count - gap, gap});
  }
  return result;
}

void ExpertWeights::map(int file, std::span<const Index> offsets) {
  const auto parts = segments();
  require(offsets.size() == parts.size(), "these weights have ", parts.size(), " segments, not ", offsets.size());
  struct stat status{};
  require_system(fstat(file, &status) == 0);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    require(offsets[i] >= 0 && offsets[i] % sysconf(_SC_PAGESIZE) == 0, "segment ", i, " does not begin on a page");
    require(offsets[i] <= status.st_size - std::ssize(parts[i]), "the packed file ends within segment ", i);
  }

  const Runtime::Lease lease(*runtime_);
  // If the system refuses halfway, the weights count as never loaded.
  const Index matrices = shape_.experts * std::ssize(shape_.projections());
  missing_ = matrices * (shape_.has_bias ? 2 : 1);
  stored_.assign(stored_.size(), false);
  for (std::size_t i = 0; i < slices_.size(); ++i) {
    const Pages& pages = slices_[i].memory;
    require_system(mmap(pages.data(), pages.bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, file,
                        offsets[i]) != MAP_FAILED);
    madvise(pages.data(), pages.bytes(), MADV_HUGEPAGE);
  }
  const Index bias_bytes = std::ssize(parts.back());
  require_system(pread(file, biases_.data(), bias_bytes, offsets.back()) == bias_bytes);
  stored_.assign(stored_.size(), true);
  missing_ = 0;
}

}  // namespace kt
