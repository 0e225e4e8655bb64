#include "moe/pass.h"

#include <algorithm>
#include <cstring>

namespace kt {

Pass::Pass(const Layer& layer, const Inputs& inputs, const View& tokens, bool needs_inward_adapters)
    : layer(layer),
      lease(layer.weights().runtime()),
      weights(layer.weights(), inputs.trained),
      shape(layer.weights().shape()),
      kernels(layer.weights().kernels()),
      inputs(inputs),
      routing(lease, inputs.expert_ids, inputs.routing_weights, shape.experts),
      adapters(lease, kernels, inputs, routing, needs_inward_adapters),
      results(weights.slice_count()),
      tokens_(tokens),
      reads_in_place_(kernels.takes_index && tokens.type == kernels.operand && shape.hidden % kPanel == 0) {}

void Pass::for_each_wave(std::vector<ScratchRequest> buffers, const std::function<void()>& stages) {
  const Index hidden = shape.hidden_panels() * kPanel;
  if (reads_in_place_) {
    static constexpr Index kWholeBatch = 0;
    gathered = {token_rows(tokens_, 0), &kWholeBatch};
  } else {
    buffers.push_back({&gathered, kernels.operand, hidden});
  }
  buffers.push_back({&activated, kernels.operand, shape.intermediate_panels() * kPanel});
  buffers.push_back({&lora_operands, kernels.operand, adapters.operand_width()});
  for (int pool = 0; pool < std::ssize(results); ++pool) buffers.push_back({&results[pool], DType::kF32, hidden, pool});
  auto waves = cut_waves(routing.first_row_of_expert(), divide_scratch(buffers));
  if (waves.size() > 1) sums_ = Buffer(inputs.x.shape[0] * shape.hidden * size_of(DType::kF32));
  for (Wave& wave : waves) {
    wave_ = std::move(wave);
    stages();
  }
}

// Fills in the requests' buffers, and returns the rows that a wave may have. The shape alone sets that number. What all
// pools share counts against the first one's budget.
Index Pass::divide_scratch(const std::vector<ScratchRequest>& requests) {
  const int pools = static_cast<int>(lease.plan().pools.size());
  const auto place_of = [pools](int pool) { return pool == kAllPools && pools > 1 ? pools : std::max(pool, 0); };
  std::vector<Index> bytes_per_row(pools + 1);
  for (const ScratchRequest& request : requests) bytes_per_row[place_of(request.pool)] += request.row_bytes();
  const Index fitting = layer.scratch_budget() / (bytes_per_row.front() + bytes_per_row.back());
  const Index capacity = lesser(routing.slots(), std::max(fitting, kRowBlock));

  std::vector<std::byte*> next(bytes_per_row.size());
  for (int pool = pools > 1 ? kAllPools : 0; pool < pools; ++pool)
    next[place_of(pool)] = lease.scratch(pool, bytes_per_row[place_of(pool)] * capacity);
  for (const ScratchRequest& request : requests) {
    std::byte*& free = next[place_of(request.pool)];
    *request.buffer = {{free, request.type, request.row_bytes() / size_of(request.type)}, &wave_.rows.begin};
    free += request.row_bytes() * capacity;
  }
  return capacity;
}

void Pass::for_each_task(const char* stage, const Queues& queues, const std::function<void(Gemm&, const Task&)>& body,
                         const Estimate& estimate) {
  const auto drain = [&](Worker& worker) {
    Gemm gemm(kernels, worker);
    while (const Task* task = worker.tasks.take()) body(gemm, *task);
  };
  lease.run(stage, queues, drain, estimate);
}

void Pass::for_each_rows(const char* stage, Index depth, const std::function<void(Gemm&, Index, Range)>& body) {
  const Queues queues = cut_stage(wave(), {{{0, 1}, depth}}, std::ssize(lease.plan().threads));
  const auto estimate = [this, depth](const Task& task, std::vector<Effort>& pieces) {
    pieces.push_back(product_effort(task.rows.size(), depth, adapters.product_width(), size_of(DType::kF32)));
  };
  for_each_task(stage, queues, [&body](Gemm& gemm, const Task& task) { body(gemm, task.item, task.rows); }, estimate);
}

void Pass::for_each_block(const char* stage, std::span<const Projection> projections, Direction direction,
                          const std::function<void(ExpertBlock&)>& body) {
  run_blocks(stage, wave(), projections, direction, false, body);
}

// With partial results, each further pool sends an FP32 row across the nodes for every row. A joined expert sends its
// weights across instead, so an expert is joined where those are fewer bytes. Like the method of a product, this
// depends only on its own rows. A single token's adapters go into the first pool's results, so it joins nothing.
void Pass::for_each_result_block(const char* stage, std::span<const Projection> projections, Direction direction,
                                 const std::function<void(ExpertBlock&)>& body) {
  const Index further_pools = weights.slice_count() - 1;
  if (further_pools == 0 || inputs.x.shape[0] == 1) return for_each_block(stage, projections, direction, body);
  least_joined_rows_ = ceil_div(std::ssize(projections) * shape.intermediate * size_of(DType::kBf16),
                                further_pools * size_of(DType::kF32));
  for (const bool joined : {true, false}) {
    Wave part = wave();
    std::erase_if(part.segments, [&](const Segment& segment) { return is_joined(segment.expert) != joined; });
    run_blocks(stage, part, projections, direction, joined, body);
  }
}

std::span<const WaveRows> Pass::results_of(Index row) const {
  if (least_joined_rows_ > routing.rows()) return results;
  const auto firsts = routing.first_row_of_expert();
  const Index expert = std::ranges::upper_bound(firsts, row) - firsts.begin() - 1;
  if (!is_joined(expert)) return results;
  return {&results[home_pool(expert, weights.slice_count())], 1};
}

void Pass::run_blocks(const char* stage, const Wave& wave, std::span<const Projection> projections, Direction direction,
                      bool joined, const std::function<void(ExpertBlock&)>& body) {
  const int slices = weights.slice_count();
  std::vector<PoolWork> work;
  for (int pool = 0; pool < slices; ++pool) {
    const Matrix slice = weights.matrix(pool, 0, projections.front());
    const Range panels = slice.panels(direction);
    const Index depth = joined ? shape.intermediate : slice.depth(direction).size();
    work.push_back({joined ? panels.part(pool, slices) : panels, depth * std::ssize(projections)});
  }
  const auto multiply = [&](Gemm& gemm, const Task& task) {
    const int first = joined ? home_pool(task.item, slices) : task.pool;
    for (int slice = first; slice < first + (joined ? slices : 1); ++slice) {
      ExpertBlock block(weights, direction, projections.front(), gemm, task, routing.rows_of_expert(task.item).size(),
                        slice % slices, joined);
      body(block);
    }
  };
  // Going forward, the projections share their rows and each has its own result.
  const Index outputs = direction == Direction::kForward ? std::ssize(projections) : 1;
  const auto estimate = [&work, outputs](const Task& task, std::vector<Effort>& pieces) {
    pieces.push_back(product_effort(task.rows.size(), work[task.pool].depth / outputs,
                                    outputs * task.panels.size() * kPanel, size_of(DType::kF32)));
  };
  for_each_task(stage, cut_stage(wave, work, std::ssize(lease.plan().threads)), multiply, estimate);
}

Rows Pass::token_rows(const View& tokens, Index first_row) const {
  return {tokens.data, tokens.type, shape.hidden, routing.token_of_row() + first_row};
}

void Pass::gather(Range rows) const {
  if (reads_in_place_) return;
  kernels.copy(token_rows(tokens_, rows.begin), gathered.from(rows.begin), rows.size(), shape.hidden,
               shape.hidden_panels() * kPanel, 1);
}

// Empty if the adapter has no such factor of its own.
Matrix Pass::factor(Projection projection, Direction direction, Index expert) const {
  const Adapter& adapter = adapters[projection];
  if (direction == Direction::kForward) return adapter.owns_a ? adapter.a(expert) : Matrix();
  return adapter ? adapter.b(expert) : Matrix();
}

void Pass::project(Gemm& gemm, const Projecting& stage, Projection projection, const WaveRows& input,
                   Rows products) const {
  const Adapter& adapter = adapters[projection];
  const auto [projections, direction, expert, rows] = stage;
  const auto upcoming = [&]() -> Upcoming {
    Matrix next;
    if (projection != stage.projections.back()) next = factor(stage.projections.back(), stage.direction, stage.expert);
    const Task* task = next.is_plain() ? nullptr : gemm.worker().tasks.peek();
    if (task != nullptr) next = factor(stage.projections.front(), stage.direction, task->item);
    return {next, stage.direction, next.panels(stage.direction)};
  };
  Term term{.a = input.from(rows.begin),
            .b = factor(projection, direction, expert),
            .direction = direction,
            .a_is_padded = true};
  if (direction == Direction::kForward) term.a_mask = adapters.mask(projection, rows.begin);
  gemm.run({.terms = {&term, 1},
            .rows = rows.size(),
            .width = adapter.rank,
            .panels = term.b.panels(direction),
            .all_rows = routing.rows_of_expert(expert).size(),
            .c = products,
            .accumulate = !adapter.owns_a,
            .upcoming = std::cref(upcoming)});
  kernels.copy(products, lora_operand(adapter, rows.begin), rows.size(), adapter.rank,
               round_up(adapter.rank, kernels.depth_multiple), adapter.scale);
}

Bf16* Pass::preactivations(const Saved& saved, const ExpertBlock& block, Index panel) const {
  if (!saved.preactivations) return nullptr;
  const Range all = routing.rows_of_expert(block.expert());
  const Index within = panel * all.size() + block.row() - all.begin;
  return static_cast<Bf16*>(saved.preactivations.data) + all.begin * layer.preactivation_width() +
         within * layer.activation().saved_width();
}

// A running FP32 sum survives a trip through memory unchanged, so neither waves nor batches of terms show in the bits.
void Pass::combine_token(Index first_row, const View& output, bool weighted, Gemm& gemm) const {
  constexpr Index kTermsAtOnce = 32;
  static_assert(sizeof(Workspace::left) >= kMaxFeatures * sizeof(float));
  std::array<const float*, kTermsAtOnce> terms{};
  std::array<float, kTermsAtOnce> factors{};
  Index count = 0;
  const auto add = [&](const float* term, float factor) {
    terms[count] = term;
    factors[count++] = factor;
  };
  const auto flush = [&](Rows to) {
    kernels.sum_rows(terms.data(), factors.data(), std::exchange(count, 0), shape.hidden, to);
  };

  const Index token = routing.token_of_row()[first_row];
  const Rows sums{sums_.as<float>(), DType::kF32, shape.hidden};
  if (routing.previous_row()[first_row] != Routing::kNone) add(sums.row<float>(token), 1);
  Index row = first_row;
  for (; row != Routing::kNone && row < wave().rows.end; row = routing.next_row()[row]) {
    for (const WaveRows& partial : results_of(row)) {
      if (count == kTermsAtOnce) {
        flush({gemm.spare().data(), DType::kF32});
        add(gemm.spare().data(), 1);
      }
      add(partial.floats(row), weighted ? routing.weight_of_row()[row] : 1);
    }
  }
  flush(row == Routing::kNone ? Rows{output.data, output.type, shape.hidden}.from(token) : sums.from(token));
}

void Pass::combine(const char* stage, const View& output, bool weighted, const std::function<void(Index)>& on_row) {
  constexpr Index kElementsPerTask = Index{1} << 14;
  const Range rows = wave().rows;
  const Queues queues = even_tasks(rows.size(), ceil_div(kElementsPerTask, shape.hidden));
  const auto sum = [&](Gemm& gemm, const Task& task) {
    for (Index row = rows.begin + task.rows.begin; row < rows.begin + task.rows.end; ++row) {
      // A token's first row in the wave owns its sum.
      if (routing.previous_row()[row] < rows.begin) combine_token(row, output, weighted, gemm);
      if (on_row) on_row(row);
    }
  };
  const auto estimate = [&](const Task& task, std::vector<Effort>& pieces) {
    Index moved = 0;  // rows of FP32
    for (Index first = rows.begin + task.rows.begin; first < rows.begin + task.rows.end; ++first) {
      if (routing.previous_row()[first] >= rows.begin) continue;
      moved += routing.previous_row()[first] != Routing::kNone ? 2 : 1;
      for (Index row = first; row != Routing::kNone && row < rows.end; row = routing.next_row()[row])
        moved += std::ssize(results_of(row));
    }
    pieces.push_back({.bytes = moved * shape.hidden * size_of(DType::kF32)});
  };
  for_each_task(stage, queues, sum, std::cref(estimate));
}

void Pass::clear_unrouted(const View& output, const View& slot_values) {
  constexpr Index kTokensPerTask = 64;
  if (routing.rows() == routing.slots()) return;
  const Index top_k = inputs.expert_ids.shape[1];
  const Index row_bytes = shape.hidden * size_of(output.type);
  lease.for_each("clear", even_tasks(output.shape[0], kTokensPerTask), [&](const Task& task) {
    for (Index token = task.rows.begin; token < task.rows.end; ++token) {
      bool routed = false;
      for (Index slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
        const bool here = routing.row_of_slot()[slot] != Routing::kNone;
        if (!here && slot_values) static_cast<float*>(slot_values.data)[slot] = 0;
        routed = routed || here;
      }
      if (!routed) std::memset(static_cast<std::byte*>(output.data) + token * row_bytes, 0, row_bytes);
    }
  });
}

}  // namespace kt
