#include "moe/expert_weights.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "base/process.h"
#include "quant/store.h"

namespace kt {
namespace {

Index part_number(Index expert, Projection projection, bool is_bias) {
  return (expert * std::ssize(kProjections) + projection) * 2 + (is_bias ? 1 : 0);
}

std::string part_name(Index expert, Projection projection, bool is_bias) {
  return concat("the ", kProjectionNames[projection], is_bias ? " bias" : " weight", " of expert ", expert);
}

void require_size(const char* name, Index size, Index limit) {
  require(size >= 1 && size <= limit, name, " must be from 1 to ", limit, ", not ", size);
}

}  // namespace

ExpertWeights::ExpertWeights(const ExpertShape& shape, std::shared_ptr<Runtime> runtime, const Kernels& kernels)
    : shape_(shape), runtime_(std::move(runtime)), kernels_(&kernels) {
  require_size("the number of experts", shape.experts, kMaxExperts);
  require_size("the hidden size", shape.hidden, kMaxFeatures);
  require_size("the intermediate size", shape.intermediate, kMaxFeatures);
  for (const Projection projection : shape.projections()) {
    const Format format = shape.format_of(projection);
    require_supported(format);
    require(!shape.plain || format.code == Code::kBf16, "plain weights are BF16, and cannot have another format");
  }
  const Range panels{0, shape.intermediate_panels()};
  require_memory("a layer's experts", shape.experts * expert_bytes(panels));

  const Index pools = lesser(std::ssize(runtime_->plan().pools), panels.size());
  for (int pool = 0; pool < pools; ++pool) {
    const Range part = panels.part(pool, pools);
    Slice& slice = slices_.emplace_back(Slice{part, runtime_->allocate(pool, shape.experts * expert_bytes(part))});
    for (const Projection projection : shape.projections()) {
      slice.offsets[projection] = slice.expert_bytes;
      slice.expert_bytes += layout(part, projection).bytes();
    }
  }
  if (shape.has_bias) biases_.resize(bias_offset(shape.experts, kGate));
  stored_.resize(part_number(shape.experts, kGate, false));
  missing_ = shape.experts * std::ssize(shape.projections()) * (shape.has_bias ? 2 : 1);
}

Index ExpertWeights::bytes() const {
  Index total = std::ssize(biases_) * size_of(DType::kF32);
  for (const Slice& slice : slices_) total += slice.memory.bytes();
  return total;
}

Matrix ExpertWeights::sliced(const Matrix& whole, Range panels, Projection projection) const {
  const Range hidden{0, shape_.hidden_panels()};
  return projection == kDown ? whole.slice(hidden, panels) : whole.slice(panels, hidden);
}

Matrix ExpertWeights::layout(Range panels, Projection projection) const {
  const Matrix whole = Matrix::packed(shape_.format_of(projection), shape_.out(projection), shape_.in(projection));
  return sliced(whole, panels, projection);
}

Index ExpertWeights::expert_bytes(Range panels) const {
  if (shape_.plain) return 0;
  Index bytes = 0;
  for (const Projection projection : shape_.projections()) bytes += layout(panels, projection).bytes();
  return bytes;
}

Matrix ExpertWeights::plain_slice(int pool, Rows rows, Projection projection) const {
  return sliced(Matrix::plain(rows, shape_.out(projection), shape_.in(projection)), slices_[pool].panels, projection);
}

Matrix ExpertWeights::matrix(int pool, Index expert, Projection projection) const {
  if (shape_.plain) return plain_slice(pool, borrowed_[projection].matrix(expert), projection);
  const Slice& slice = slices_[pool];
  return layout(slice.panels, projection)
      .at(slice.memory.data() + expert * slice.expert_bytes + slice.offsets[projection]);
}

// Tasks whose `rows` are block rows of the matrix. Each spans a huge page, so threads seldom wait on the same fault.
Queues ExpertWeights::block_rows(Index expert, Projection projection) const {
  constexpr Index kBlocksPerTask = 256;
  Queues queues(slice_count());
  for (int pool = 0; pool < slice_count(); ++pool) {
    const Matrix part = matrix(pool, expert, projection);
    const Index tasks =
        lesser(part.out_blocks().size(), ceil_div(part.out_blocks().size() * part.in_blocks().size(), kBlocksPerTask));
    for (Index task = 0; task < tasks; ++task)
      queues[pool].push_back({.pool = pool, .rows = part.out_blocks().part(task, tasks)});
  }
  return queues;
}

void ExpertWeights::store(Index expert, Projection projection, const View& matrix) {
  require_part(expert, projection, false);
  require_packed();
  const std::string name = part_name(expert, projection, false);
  require_shape(name, matrix, {shape_.out(projection), shape_.in(projection)});
  require_float(name, matrix);
  const bool transposed = !matrix.has_unit_stride(1);
  require(!transposed || matrix.has_unit_stride(0), name, " must have a unit stride in one dimension");

  Runtime::Lease lease(*runtime_);
  if (const Format format = shape_.format_of(projection); format.code != Code::kBf16) {
    pack_codes(lease, expert, projection, quantise(lease, *kernels_, name, format, matrix).matrix);
    return;
  }
  std::atomic<bool> finite = true;
  lease.for_each("pack", block_rows(expert, projection), [&](const Task& task) {
    const Matrix part = this->matrix(task.pool, expert, projection);
    for (Index block = task.rows.begin; block < task.rows.end; ++block) {
      if (!store_weights(*kernels_, part, block, matrix)) finite = false;
    }
  });
  mark_stored(expert, projection, false, finite);
  require(finite, name, " has a value that is not finite");
}

void ExpertWeights::borrow(Projection projection, const View& stack) {
  require_part(0, projection, false);
  require(shape_.plain, "this layer packs its weights, and cannot borrow them");
  const std::string name = concat("the ", kProjectionNames[projection], " weights");
  require_shape(name, stack, {shape_.experts, shape_.out(projection), shape_.in(projection)});
  require(stack.type == DType::kBf16 && stack.has_unit_stride(2), name, " must be rows of adjacent BF16 values");
  const Runtime::Lease lease(*runtime_);
  borrowed_[projection] = stack;
  for (Index expert = 0; expert < shape_.experts; ++expert) mark_stored(expert, projection, false);
}

void ExpertWeights::store_codes(Index expert, Projection projection, const CodedMatrix& matrix) {
  require_part(expert, projection, false);
  const Format format = shape_.format_of(projection);
  require(format.code != Code::kBf16, "this layer holds BF16 weights, not codes");
  Runtime::Lease lease(*runtime_);
  require_valid(lease, part_name(expert, projection, false), format, matrix, shape_.out(projection),
                shape_.in(projection));
  pack_codes(lease, expert, projection, matrix);
}

void ExpertWeights::pack_codes(Runtime::Lease& lease, Index expert, Projection projection, const CodedMatrix& matrix) {
  lease.run("pack", block_rows(expert, projection), [&](Worker& worker) {
    while (const Task* task = worker.tasks.take()) {
      const Matrix part = this->matrix(task->pool, expert, projection);
      for (Index block = task->rows.begin; block < task->rows.end; ++block) {
        kt::store_codes(*kernels_, part, block, matrix, worker.scratch);
      }
    }
  });
  mark_stored(expert, projection, false);
}

void ExpertWeights::unpack(Index expert, Projection projection, const View& matrix) const {
  require_part(expert, projection, false);
  require_dense("the unpacked matrix", matrix, DType::kBf16, {shape_.out(projection), shape_.in(projection)});
  Runtime::Lease lease(*runtime_);
  require_stored(expert, projection, false);
  lease.for_each("unpack", block_rows(expert, projection), [&](const Task& task) {
    const Matrix part = this->matrix(task.pool, expert, projection);
    for (Index block = task.rows.begin; block < task.rows.end; ++block)
      load_weights(*kernels_, part, block, matrix.rows());
  });
}

Index ExpertWeights::bias_offset(Index expert, Projection projection) const {
  const Index inward = shape_.intermediate_panels() * kPanel;
  return expert * (2 * inward + shape_.hidden_panels() * kPanel) + projection * inward;
}

const float* ExpertWeights::bias(Index expert, Projection projection) const {
  return shape_.has_bias ? &biases_[bias_offset(expert, projection)] : nullptr;
}

void ExpertWeights::store_bias(Index expert, Projection projection, const View& bias) {
  require_part(expert, projection, true);
  const std::string name = part_name(expert, projection, true);
  require_shape(name, bias, {shape_.out(projection)});
  require_float(name, bias);
  const Runtime::Lease lease(*runtime_);
  float* const values = &biases_[bias_offset(expert, projection)];
  kernels_->copy(bias.rows(), {values, DType::kF32, 1}, bias.shape[0], 1, 1, 1);
  const bool finite = !any_reaches<std::uint32_t>(values, bias.shape[0], 0x7fffffff, 0x7f800000);
  mark_stored(expert, projection, true, finite);
  require(finite, name, " has a value that is not finite");
}

std::vector<float> ExpertWeights::unpack_bias(Index expert, Projection projection) const {
  require_part(expert, projection, true);
  const Runtime::Lease lease(*runtime_);
  require_stored(expert, projection, true);
  const auto first = biases_.begin() + bias_offset(expert, projection);
  return {first, first + shape_.out(projection)};
}

void ExpertWeights::require_part(Index expert, Projection projection, bool is_bias) const {
  require(expert >= 0 && expert < shape_.experts, "expert ", expert, " is not among this layer's ", shape_.experts);
  require(projection != kGate || shape_.has_gate, "this layer's activation has no gate");
  require(!is_bias || shape_.has_bias, "this layer was built without biases");
}

void ExpertWeights::require_packed() const {
  require(!shape_.plain, "this layer's weights are plain: they are borrowed, and not stored");
}

void ExpertWeights::require_stored(Index expert, Projection projection, bool is_bias) const {
  if (!stored_[part_number(expert, projection, is_bias)]) {
    throw std::runtime_error(part_name(expert, projection, is_bias) + " was never loaded");
  }
}

void ExpertWeights::mark_stored(Index expert, Projection projection, bool is_bias, bool is_stored) {
  auto stored = stored_[part_number(expert, projection, is_bias)];
  if (stored != is_stored) missing_ += is_stored ? -1 : 1;
  stored = is_stored;
}

void ExpertWeights::require_complete() const {
  for (Index expert = 0; missing_ > 0 && expert < shape_.experts; ++expert) {
    for (const Projection projection : shape_.projections()) {
      require_stored(expert, projection, false);
      if (shape_.has_bias) require_stored(expert, projection, true);
    }
  }
}

}  // namespace kt
