#include "weights/store.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "base/error.h"
#include "base/process.h"
#include "quant/gguf_rows.h"
#include "quant/store.h"

namespace kt {

WeightStore::WeightStore(LayerSpec spec, std::shared_ptr<Runtime> runtime, const Kernels& kernels)
    : layout_(std::move(spec), std::ssize(runtime->plan().pools)),
      runtime_(std::move(runtime)),
      kernels_(&kernels),
      slot_(new_slot()),
      biases_(layout_.bias_offset(layout_.spec().experts, 0)),
      stored_(2 * layout_.spec().experts * layout_.spec().projections.size()) {
  mark_all_stored(false);
}

std::shared_mutex& WeightStore::mutex() const {
  const auto lock = lock_globals();
  return (*mutexes_)[fork_generation()];
}

Index WeightStore::bytes() const {
  Index total = std::ssize(biases_) * size_of(DType::kF32);
  for (int pool = 0; pool < layout_.slice_count(); ++pool) total += layout_.slice_bytes(pool);
  return total;
}

Slot WeightStore::new_slot(std::span<const Index> sizes, bool is_inherited) const {
  const bool dense = layout_.spec().dense;
  const auto size_of_slice = [&](int pool) {
    return std::max(layout_.slice_bytes(pool), pool < std::ssize(sizes) ? sizes[pool] : 0);
  };
  Index total = 0;
  for (int pool = 0; pool < layout_.slice_count(); ++pool) total += size_of_slice(pool);
  require_memory(dense ? "a linear layer" : "a layer's experts", total);
  Slot slot;
  for (int pool = 0; pool < layout_.slice_count(); ++pool)
    slot.push_back(runtime_->allocate(dense ? kAllPools : pool, size_of_slice(pool)));
  for (const Pages& pages : slot) {
    if (!is_inherited) madvise(pages.data(), pages.bytes(), MADV_WIPEONFORK);
  }
  return slot;
}

Slot WeightStore::vacate() {
  const std::scoped_lock lock(mutex());
  mark_all_stored(false);
  return std::exchange(slot_, {});
}

WeightStore::WriteLock WeightStore::lock_to_write(const Part& part) {
  WriteLock lock = Runtime::loads_alone() ? WriteLock(std::shared_lock(mutex())) : std::unique_lock(mutex());
  require_slot();
  require(!Runtime::loads_alone() || !stored_[part.number], part.name, " is stored already, and a step may read it");
  return lock;
}

Slot WeightStore::exchange(Slot slot) {
  require(std::ssize(slot) == layout_.slice_count(), "this layer needs a slot of ", layout_.slice_count(), " slices");
  for (int pool = 0; pool < layout_.slice_count(); ++pool)
    require(slot[pool].bytes() >= layout_.slice_bytes(pool), "slice ", pool, " of the slot is too small");
  const std::scoped_lock lock(mutex());
  mark_all_stored(false);
  return std::exchange(slot_, std::move(slot));
}

// Calls `body(slice, row of blocks, scratch)`. A task spans a huge page, so threads seldom wait on the same fault.
template <class Body>
void WeightStore::for_each_block_row(Runtime::Lease& lease, const char* stage, const Part& part,
                                     const Body& body) const {
  constexpr Index kBlocksPerTask = 256;
  Queues queues(layout_.slice_count());
  for (int pool = 0; pool < layout_.slice_count(); ++pool) {
    const Matrix slice = matrix(pool, part.expert, part.projection);
    const Range rows = slice.out_blocks();
    const Index tasks = lesser(rows.size(), ceil_div(rows.size() * slice.in_blocks().size(), kBlocksPerTask));
    for (Index task = 0; task < tasks; ++task) queues[pool].push_back({.pool = pool, .rows = rows.part(task, tasks)});
  }
  lease.run(stage, queues, [&](Worker& worker) {
    while (const Task* task = worker.tasks.take()) {
      const Matrix slice = matrix(task->pool, part.expert, part.projection);
      for (Index row = task->rows.begin; row < task->rows.end; ++row) body(slice, row, worker.scratch);
    }
  });
}

void WeightStore::store(Index expert, int projection, const View& matrix) {
  const Part target = part(expert, projection, false);
  require_shape(target.name, matrix, {target.spec.out, target.spec.in});
  require_float(target.name, matrix);
  require(matrix.has_unit_stride(0) || matrix.has_unit_stride(1), target.name,
          " must have a unit stride in one dimension");

  const WriteLock lock = lock_to_write(target);
  Runtime::Lease lease(runtime_->loader());
  if (target.spec.format.code != Code::kBf16) {
    pack_codes(lease, target, quantise(lease, *kernels_, target.name, target.spec.format, matrix).matrix);
    return;
  }
  std::atomic<bool> finite = true;
  for_each_block_row(lease, "pack", target, [&](const Matrix& slice, Index row, std::byte*) {
    if (!store_weights(*kernels_, slice, row, matrix)) finite = false;
  });
  mark_stored(target, finite);
}

void WeightStore::store_codes(Index expert, int projection, const CodedMatrix& matrix) {
  const Part target = part(expert, projection, false);
  require(target.spec.format.code != Code::kBf16, "this layer holds BF16 weights, not codes");
  const WriteLock lock = lock_to_write(target);
  Runtime::Lease lease(runtime_->loader());
  require_valid(lease, target.name, target.spec.format, matrix, target.spec.out, target.spec.in);
  pack_codes(lease, target, matrix);
}

void WeightStore::store_gguf(Index expert, int projection, const View& rows, const View& codebook) {
  const Part target = part(expert, projection, false);
  const GgufRows source(*kernels_, target.name, target.spec.format, rows, codebook, target.spec.out, target.spec.in);
  const WriteLock lock = lock_to_write(target);
  Runtime::Lease lease(runtime_->loader());
  std::atomic<bool> finite = true;
  for_each_block_row(lease, "pack", target, [&](const Matrix& slice, Index row, std::byte*) {
    if (!source.store(slice, row)) finite = false;
  });
  stored_[target.number] = finite.load();
  require(finite, target.name, " has a scale that is not finite, or is above 1e30");
}

void WeightStore::pack_codes(Runtime::Lease& lease, const Part& part, const CodedMatrix& matrix) {
  for_each_block_row(lease, "pack", part, [&](const Matrix& slice, Index row, std::byte* scratch) {
    kt::store_codes(*kernels_, slice, row, matrix, scratch);
  });
  mark_stored(part, true);
}

void WeightStore::unpack(Index expert, int projection, const View& matrix) const {
  const Part source = part(expert, projection, false);
  require_dense("the unpacked matrix", matrix, DType::kBf16, {source.spec.out, source.spec.in});
  const std::shared_lock lock(mutex());
  require_stored(source);
  Runtime::Lease lease(runtime_->loader());
  for_each_block_row(lease, "unpack", source, [&](const Matrix& slice, Index row, std::byte*) {
    load_weights(*kernels_, slice, row, matrix.rows());
  });
}

void WeightStore::store_bias(Index expert, int projection, const View& bias) {
  const Part target = part(expert, projection, true);
  require_shape(target.name, bias, {target.spec.out});
  require_float(target.name, bias);
  const WriteLock lock = lock_to_write(target);
  float* const values = &biases_[layout_.bias_offset(expert, projection)];
  kernels_->copy(bias.rows(), {values, DType::kF32, 1}, bias.shape[0], 1, 1, 1);
  mark_stored(target, !any_reaches<std::uint32_t>(values, bias.shape[0], 0x7fffffff, 0x7f800000));
}

std::vector<float> WeightStore::unpack_bias(Index expert, int projection) const {
  const Part source = part(expert, projection, true);
  const std::shared_lock lock(mutex());
  require_stored(source);
  return {bias(expert, projection), bias(expert, projection) + source.spec.out};
}

std::vector<std::span<const std::byte>> WeightStore::segments() const {
  require_packed();
  require_slot();
  std::vector<std::span<const std::byte>> result;
  result.reserve(slot_.size() + 1);
  for (int pool = 0; pool < layout_.slice_count(); ++pool)
    result.emplace_back(slot_[pool].data(), layout_.slice_bytes(pool));
  result.push_back(std::as_bytes(std::span(biases_)));
  return result;
}

void WeightStore::store_packed(Index expert, const std::vector<View>& parts) {
  const int projections = static_cast<int>(layout_.spec().projections.size());
  const WriteLock lock = lock_to_write(part(expert, projections - 1, false));
  require(parts.size() == slot_.size() + 1, "these weights have ", slot_.size() + 1, " segments, not ", parts.size());
  const auto copy = [expert](const View& from, void* segment, Index bytes) {
    require_dense("an expert's packed bytes", from, DType::kU8, {bytes});
    if (bytes > 0) std::memcpy(static_cast<std::byte*>(segment) + expert * bytes, from.data, bytes);
  };
  for (int pool = 0; pool < layout_.slice_count(); ++pool)
    copy(parts[pool], slot_[pool].data(), layout_.expert_bytes(pool));
  copy(parts.back(), biases_.data(), layout_.bias_offset(1, 0) * size_of(DType::kF32));
  for (Index number = 0; number < Index{2} * projections; ++number) stored_[expert * 2 * projections + number] = true;
}

void WeightStore::map(int file, std::span<const Index> offsets) {
  const auto require_system = [](bool succeeded) {
    if (!succeeded) throw std::system_error(errno, std::generic_category(), "the packed file cannot be mapped");
  };
  const std::scoped_lock lock(mutex());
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

WeightStore::Part WeightStore::part(Index expert, int projection, bool is_bias) const {
  const LayerSpec& layer = layout_.spec();
  const ProjectionSpec& spec = layer.projections.at(projection);
  require(expert >= 0 && expert < layer.experts, "expert ", expert, " is not among this layer's ", layer.experts);
  require(!spec.absent, "this layer's activation has no ", spec.name);
  require(!is_bias || layer.has_bias, "this layer was built without biases");
  if (!is_bias) require_packed();
  return {expert, projection, spec,
          concat("the ", spec.name, is_bias ? " bias" : " weight", layer.dense ? "" : concat(" of expert ", expert)),
          (expert * std::ssize(layer.projections) + projection) * 2 + (is_bias ? 1 : 0)};
}

void WeightStore::require_packed() const {
  require(!layout_.spec().plain, "this layer's weights are plain: they are borrowed, and not stored");
}

void WeightStore::require_slot() const {
  if (slot_.empty()) throw std::runtime_error("these weights are not in memory");
}

void WeightStore::require_stored(Range experts) const {
  const Index projections = std::ssize(layout_.spec().projections);
  for (Index number = 2 * projections * experts.begin; number < 2 * projections * experts.end; ++number) {
    if (!stored_[number])
      require_stored(part(number / 2 / projections, static_cast<int>(number / 2 % projections), number % 2 == 1));
  }
}

void WeightStore::require_stored(const Part& part) const {
  if (!stored_[part.number]) throw std::runtime_error(part.name + " was never loaded");
}

void WeightStore::mark_stored(const Part& part, bool is_finite) {
  stored_[part.number] = is_finite;
  require(is_finite, part.name, " has a value that is not finite");
}

void WeightStore::mark_all_stored(bool is_stored) {
  const LayerSpec& layer = layout_.spec();
  auto flag = stored_.begin();
  for (Index expert = 0; expert < layer.experts; ++expert) {
    for (const ProjectionSpec& spec : layer.projections) {
      for (const bool is_held : {!layer.plain, layer.has_bias}) *flag++ = is_stored || spec.absent || !is_held;
    }
  }
}

std::shared_lock<std::shared_mutex> WeightStore::lock_complete() const {
  std::shared_lock lock(mutex());
  require_stored(Range{0, layout_.spec().experts});
  return lock;
}

std::shared_lock<std::shared_mutex> WeightStore::lock_experts(std::span<const std::int64_t> experts) const {
  std::shared_lock lock(mutex());
  require_slot();
  if (std::ranges::find(stored_, false, [](const auto& flag) { return flag.load(); }) == stored_.end()) return lock;
  for (const Index expert : experts) {
    if (expert >= 0 && expert < layout_.spec().experts) require_stored(Range{expert, expert + 1});
  }
  return lock;
}

}  // namespace kt
