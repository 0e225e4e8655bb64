#include <cstring>

#include "moe/pass.h"
#include "moe/passes.h"

namespace kt {
namespace {

class Forward : Pass {
 public:
  Forward(const Layer& layer, Runtime::Lease& lease, const Inputs& inputs, const Saved& saved)
      : Pass(layer, lease, inputs, inputs.x, true), saved_(saved) {}

  void run(const View& output) {
    for_each_wave({{&unsaved_products_, DType::kF32, saved_.lora_products ? 0 : adapters.product_width()}}, [&] {
      gather_inputs();
      gate_and_up();
      project_activated();
      down();
      combine("forward.combine", output, true);
    });
    clear_unrouted(output);
    clear_spare_rows(saved_.preactivations);
    clear_spare_rows(saved_.lora_products);
  }

 private:
  // 1. Each row gets its token's x, and A x for the gate and up adapters.
  void gather_inputs() {
    for_each_rows("forward.gather", shape.hidden, [this](Engine& engine, Index expert, Range rows) {
      gather(rows);
      project(engine, shape.inward(), gathered, expert, rows);
    });
  }

  // 2. h = act(gate(x), up(x)), a panel at a time, while both tiles are hot.
  void gate_and_up() {
    for_each_panel("forward.gate_up", shape.inward(), Direction::kForward, [this](const PanelStep& step) {
      Engine& engine = step.engine();
      for (const Projection projection : shape.inward())
        apply(step, projection, gathered, engine.tile(projection), true);
      kernels.activate(layer.activation(), {.gate = engine.tile(kGate).row<float>(0),
                                            .up = engine.tile(kUp).row<float>(0),
                                            .rows = step.rows(),
                                            .saved = preactivations(saved_, step),
                                            .hidden = activated.from(step.row(), step.column())});
    });
  }

  // 3. A h for the down adapter, which needs all of h.
  void project_activated() {
    if (!adapters[kDown]) return;
    for_each_rows("forward.project", shape.intermediate, [this](Engine& engine, Index expert, Range rows) {
      project(engine, shape.projections().last(1), activated, expert, rows);
    });
  }

  // 4. Each pool's share of down(h).
  void down() {
    for_each_panel("forward.down", shape.projections().last(1), Direction::kForward, [this](const PanelStep& step) {
      apply(step, kDown, activated, results[step.pool()].from(step.row(), step.column()), step.adds_whole_terms());
    });
  }

  void project(Engine& engine, std::span<const Projection> projections, const WaveRows& input, Index expert,
               Range rows) const {
    const Rows all =
        saved_.lora_products ? saved_.lora_products.rows().from(rows.begin) : unsaved_products_.from(rows.begin);
    const auto a = [](const Adapter& adapter, Index of) { return adapter.owns_a ? adapter.a_transposed(of) : Dense(); };
    for (const Projection projection : projections) {
      const Adapter& adapter = adapters[projection];
      if (!adapter.owns_a) continue;
      const Rows products = all.from(0, adapter.product_column);
      engine.multiply({.a = input.from(rows.begin),
                       .b = a(adapter, expert),
                       .c = products,
                       .rows = rows.size(),
                       .a_mask = adapters.mask(projection, rows.begin),
                       .next = factor_after(engine, projections, projection, expert, a)});
      scale_products(adapter, products, rows);
    }
  }

  // One panel of W v, and with `whole` of bias + B (scale A v), in one FP32 accumulator.
  void apply(const PanelStep& step, Projection projection, const WaveRows& input, Rows sums, bool whole) const {
    const Adapter& adapter = adapters[projection];
    const bool adds_adapter = whole && adapter && step.sweep().ends_depth();
    const float* bias = whole && step.sweep().starts_depth() ? weights.bias(step.expert(), projection) : nullptr;
    const auto b = [&] { return adapter.b_transposed(step.expert()).panel(step.panel()); };
    if (adds_adapter) prefetch(b());
    if (bias != nullptr) step.engine().broadcast(bias + step.column(), sums, step.rows());
    step.multiply(projection, input.from(step.row()), sums, bias != nullptr);
    if (adds_adapter) {
      step.engine().multiply(
          {.a = lora_operand(adapter, step.row()), .b = b(), .c = sums, .rows = step.rows(), .accumulate = true});
    }
  }

  // Slots that are not here leave rows over at the end of a saved tensor.
  void clear_spare_rows(const View& tensor) {
    constexpr Index kRowsPerTask = 256;
    const Index row_bytes = tensor.shape[1] * size_of(tensor.type);
    if (row_bytes == 0) return;
    lease.for_each("clear", even_tasks(routing.slots() - routing.rows(), kRowsPerTask), [&](const Task& task) {
      std::memset(static_cast<std::byte*>(tensor.data) + (routing.rows() + task.rows.begin) * row_bytes, 0,
                  task.rows.size() * row_bytes);
    });
  }

  const Saved& saved_;
  WaveRows unsaved_products_;
};

}  // namespace

void run_forward(const Layer& layer, Runtime::Lease& lease, const Inputs& inputs, const View& output,
                 const Saved& saved) {
  Forward(layer, lease, inputs, saved).run(output);
}

}  // namespace kt
