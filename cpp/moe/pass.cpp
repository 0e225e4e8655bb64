#include "moe/pass.h"

#include <algorithm>
#include <cstring>

namespace kt {

void PanelStep::multiply(Projection projection, Rows a, Rows c, bool accumulate) const {
  engine_.multiply(sweep_.strip(projection, panel_), {a, c, rows(), accumulate || !sweep_.starts_depth(), expert_rows_},
                   [this, projection] { return sweep_.strip_after(projection, panel_, engine_.tasks()); });
}

Pass::Pass(const Layer& layer, Runtime::Lease& lease, const Inputs& inputs, const View& tokens,
           bool needs_inward_adapters)
    : layer(layer),
      weights(layer.weights()),
      shape(weights.shape()),
      kernels(weights.kernels()),
      lease(lease),
      inputs(inputs),
      routing(lease, inputs.expert_ids, inputs.routing_weights, shape.experts),
      adapters(lease, kernels, inputs, routing, needs_inward_adapters),
      results(weights.slice_count()),
      tokens_(tokens),
      reads_in_place_(kernels.takes_index && tokens.type == kernels.operand && shape.hidden % kPanel == 0) {}

void Pass::for_each_wave(std::vector<WaveScratch::Request> buffers, const std::function<void()>& stages) {
  const Index hidden = shape.hidden_panels() * kPanel;
  if (reads_in_place_) {
    gathered = WaveRows(token_rows(tokens_, 0));
  } else {
    buffers.push_back({&gathered, kernels.operand, hidden});
  }
  buffers.push_back({&activated, kernels.operand, shape.intermediate_panels() * kPanel});
  buffers.push_back({&lora_operands, kernels.operand, adapters.operand_width()});
  for (int pool = 0; pool < std::ssize(results); ++pool) buffers.push_back({&results[pool], DType::kF32, hidden, pool});
  const Index capacity = scratch_.divide(lease, buffers, routing.slots(), layer.scratch_budget());
  const auto waves = cut_waves(routing.first_row_of_expert(), capacity);
  if (waves.size() > 1) sums_ = Buffer(inputs.x.shape[0] * shape.hidden * size_of(DType::kF32));
  for (const Wave& wave : waves) {
    wave_ = &wave;
    scratch_.move_to(wave.rows.begin);
    stages();
  }
  wave_ = nullptr;
}

void Pass::for_each_task(const char* stage, const Queues& queues,
                         const std::function<void(Engine&, const Task&)>& body) {
  lease.run(stage, queues, [&](Worker& worker) {
    Engine engine(kernels, worker);
    while (const Task* task = worker.tasks.take()) body(engine, *task);
  });
}

void Pass::for_each_rows(const char* stage, Index depth, const std::function<void(Engine&, Index, Range)>& body) {
  const Queues queues = cut_stage(wave(), {{{0, 1}, depth}}, std::ssize(lease.plan().seats));
  for_each_task(stage, queues, [&body](Engine& engine, const Task& task) { body(engine, task.item, task.rows); });
}

void Pass::for_each_panel(const char* stage, std::span<const Projection> projections, Direction direction,
                          const std::function<void(const PanelStep&)>& body) {
  const Streaming streaming{weights, projections, direction};
  const bool makes_hidden = streaming.makes_hidden();
  std::vector<Share> shares;
  for (int pool = 0; pool < weights.slice_count(); ++pool) {
    const Range hidden{0, shape.hidden_panels()};
    const Range slice = weights.slice_panels(pool);
    const Index depth = (makes_hidden ? slice : hidden).size() * kPanel * std::ssize(projections);
    shares.push_back({makes_hidden ? hidden : slice, depth});
  }
  const Queues queues = cut_stage(wave(), shares, std::ssize(lease.plan().seats));
  for_each_task(stage, queues, [&](Engine& engine, const Task& task) {
    const Index expert_rows = routing.rows_of_expert(task.item).size();
    Sweep sweep(streaming, task);
    do {
      for (Index panel = task.panels.begin; panel < task.panels.end; ++panel) {
        body(PanelStep(sweep, engine, panel, expert_rows));
      }
    } while (sweep.advance());
  });
}

Rows Pass::token_rows(const View& tokens, Index first_row) const {
  return {tokens.data, tokens.type, shape.hidden, routing.token_of_row() + first_row};
}

void Pass::gather(Range rows) const {
  if (reads_in_place_) return;
  kernels.copy(token_rows(tokens_, rows.begin), gathered.from(rows.begin), rows.size(), shape.hidden,
               shape.hidden_panels() * kPanel, 1);
}

Dense Pass::factor_after(Engine& engine, std::span<const Projection> projections, Projection projection, Index expert,
                         Factor factor) const {
  const Dense last = projection != projections.back() ? factor(adapters[projections.back()], expert) : Dense();
  const Task* next = last.depth == 0 ? engine.tasks().peek() : nullptr;
  return next != nullptr ? factor(adapters[projections.front()], next->item) : last;
}

void Pass::scale_products(const Adapter& adapter, Rows products, Range rows) const {
  kernels.copy(products, lora_operand(adapter, rows.begin), rows.size(), adapter.rank,
               round_up(adapter.rank, kernels.depth_multiple), adapter.scale);
}

Bf16* Pass::preactivations(const Saved& saved, const PanelStep& step) const {
  if (!saved.preactivations) return nullptr;
  const Range all = routing.rows_of_expert(step.expert());
  const Index within = step.panel() * all.size() + step.row() - all.begin;
  return static_cast<Bf16*>(saved.preactivations.data) + all.begin * layer.preactivation_width() +
         within * layer.activation().saved_width();
}

// A running FP32 sum survives a trip through memory unchanged, so neither waves nor batches of terms show in the bits.
void Pass::combine_token(Index first_row, const View& output, bool weighted, Engine& engine) const {
  constexpr Index kTermsAtOnce = 32;
  static_assert(sizeof(Workspace::masked) >= kMaxFeatures * sizeof(float));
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
    for (const WaveRows& partial : results) {
      if (count == kTermsAtOnce) {
        flush({engine.space().masked, DType::kF32});
        add(engine.space().masked, 1);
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
  for_each_task(stage, queues, [&](Engine& engine, const Task& task) {
    for (Index row = rows.begin + task.rows.begin; row < rows.begin + task.rows.end; ++row) {
      // A token's first row in the wave owns its sum.
      if (routing.previous_row()[row] < rows.begin) combine_token(row, output, weighted, engine);
      if (on_row) on_row(row);
    }
  });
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
