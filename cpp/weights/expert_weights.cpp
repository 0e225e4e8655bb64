#include "weights/expert_weights.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "base/process.h"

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
  require_supported(shape.format);
  const Range panels{0, shape.intermediate_panels()};
  require_memory("a layer's experts", shape.experts * expert_bytes(panels));

  const Index pools = lesser(std::ssize(runtime_->plan().pools), panels.size());
  for (int pool = 0; pool < pools; ++pool) {
    const Range part = panels.part(pool, pools);
    slices_.push_back({part, runtime_->allocate(pool, shape.experts * expert_bytes(part))});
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

Grid ExpertWeights::layout(Range panels, Projection projection) const {
  const Range hidden{0, shape_.hidden_panels()};
  const bool is_down = projection == kDown;
  return {shape_.format, is_down ? hidden : panels, is_down ? panels : hidden, shape_.in(projection)};
}

Index ExpertWeights::expert_bytes(Range panels) const {
  return std::ssize(shape_.inward()) * layout(panels, kUp).bytes() + layout(panels, kDown).bytes();
}

Grid ExpertWeights::grid(int pool, Index expert, Projection projection) const {
  const Slice& slice = slices_[pool];
  const Grid inward = layout(slice.panels, kUp);
  const Grid down = layout(slice.panels, kDown);
  const Index matrices_before = expert * std::ssize(shape_.inward()) + projection - shape_.projections().front();
  std::byte* data = slice.memory.data() + matrices_before * inward.bytes() + expert * down.bytes();
  return (projection == kDown ? down : inward).at(data);
}

Strip ExpertWeights::strip(int pool, Index expert, Projection projection, Direction direction, Index panel) const {
  const Grid part = grid(pool, expert, projection);
  return direction == Direction::kForward ? part.strip(direction, panel, part.in().begin)
                                          : part.strip(direction, part.out().begin, panel);
}

// Tasks whose `rows` are block rows of the matrix. Each spans a huge page, so threads seldom wait on the same fault.
Queues ExpertWeights::block_rows(Index expert, Projection projection) const {
  constexpr Index kBlocksPerTask = 256;
  Queues queues(slice_count());
  for (int pool = 0; pool < slice_count(); ++pool) {
    const Grid part = grid(pool, expert, projection);
    const Index tasks = lesser(part.out().size(), ceil_div(part.out().size() * part.in().size(), kBlocksPerTask));
    for (Index task = 0; task < tasks; ++task)
      queues[pool].push_back({.pool = pool, .rows = part.out().part(task, tasks)});
  }
  return queues;
}

void ExpertWeights::store(Index expert, Projection projection, const View& matrix) {
  require_part(expert, projection, false);
  const std::string name = part_name(expert, projection, false);
  require_shape(name, matrix, {shape_.out(projection), shape_.in(projection)});
  require_float(name, matrix);
  const bool transposed = !matrix.has_unit_stride(1);
  require(!transposed || matrix.has_unit_stride(0), name, " must have a unit stride in one dimension");

  Runtime::Lease lease(*runtime_);
  if (shape_.format.code != Code::kBf16) {
    pack_codes(lease, expert, projection, quantise(lease, *kernels_, name, shape_.format, matrix).matrix);
    return;
  }
  const bool finite = pack(lease, expert, projection, matrix);
  mark_stored(expert, projection, false, finite);
  require(finite, name, " has a value that is not finite");
}

// Returns whether all weights are finite. They are checked as packed, while they are in cache.
bool ExpertWeights::pack(Runtime::Lease& lease, Index expert, Projection projection, const View& matrix) {
  const bool transposed = !matrix.has_unit_stride(1);
  const Rows source{matrix.data, matrix.type, matrix.stride[transposed ? 1 : 0]};
  std::atomic<bool> finite = true;
  lease.for_each("pack", block_rows(expert, projection), [&](const Task& task) {
    const Grid part = grid(task.pool, expert, projection);
    const Index in = part.in().begin * kPanel;
    const Index depth = part.in().size() * kPanel;
    for (Index block = task.rows.begin; block < task.rows.end; ++block) {
      const Index out = block * kPanel;
      auto* const panel = reinterpret_cast<Bf16*>(part.block(block, part.in().begin));
      const auto pack = transposed ? kernels_->pack_rows : kernels_->pack_columns;
      pack({.source = transposed ? source.from(in, out) : source.from(out, in),
            .depth = lesser(depth, shape_.in(projection) - in),
            .width = lesser(kPanel, shape_.out(projection) - out),
            .panel = panel,
            .padded_depth = depth,
            .padded_width = kPanel});
      if (any_reaches<std::uint16_t>(panel, depth * kPanel, 0x7fff, 0x7f80)) finite = false;
    }
  });
  return finite;
}

void ExpertWeights::store_codes(Index expert, Projection projection, const CodedMatrix& matrix) {
  require_part(expert, projection, false);
  require(shape_.format.code != Code::kBf16, "this layer holds BF16 weights, not codes");
  Runtime::Lease lease(*runtime_);
  require_valid(lease, part_name(expert, projection, false), shape_.format, matrix, shape_.out(projection),
                shape_.in(projection));
  pack_codes(lease, expert, projection, matrix);
}

void ExpertWeights::pack_codes(Runtime::Lease& lease, Index expert, Projection projection, const CodedMatrix& matrix) {
  lease.run("pack", block_rows(expert, projection), [&](Worker& worker) {
    while (const Task* task = worker.tasks.take()) {
      const Grid part = grid(task->pool, expert, projection);
      for (Index block = task->rows.begin; block < task->rows.end; ++block) {
        part.store(*kernels_, matrix, block, worker.scratch);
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
    const Grid part = grid(task.pool, expert, projection);
    for (Index out_block = task.rows.begin; out_block < task.rows.end; ++out_block) {
      for (Index in_block = part.in().begin; in_block < part.in().end; ++in_block) {
        CodedBlocks weights = part.strip(Direction::kForward, out_block, in_block).weights;
        weights.blocks.count = 1;
        alignas(kCacheLine) Bf16 decoded[kBlockElements];
        Prefetcher nothing;
        const bool coded = weights.code != Code::kBf16;
        if (coded) kernels_->decode(weights, decoded, nothing);
        const Bf16* block = coded ? decoded : reinterpret_cast<const Bf16*>(weights.blocks.first);
        const Rows to = matrix.rows().from(out_block * kPanel, in_block * kPanel);
        const Index outs = lesser(kPanel, shape_.out(projection) - out_block * kPanel);
        const Index ins = lesser(kPanel, shape_.in(projection) - in_block * kPanel);
        for (Index out = 0; out < outs; ++out) {
          for (Index in = 0; in < ins; ++in) to.row<Bf16>(out)[in] = block[(in / 2 * kPanel + out) * 2 + in % 2];
        }
      }
    }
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
