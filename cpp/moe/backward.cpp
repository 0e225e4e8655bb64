#include <array>
#include <numeric>

#include "moe/adapter_gradients.h"
#include "moe/weight_gradients.h"

namespace kt {
namespace {

using kt::to_float;
float to_float(float value) { return value; }

template <class T>
float dot(const float* a, const T* b, Index size) {
  constexpr Index kChains = 8;
  std::array<float, kChains> sums{};
  Index i = 0;
  for (; i + kChains <= size; i += kChains) {
    for (Index chain = 0; chain < kChains; ++chain) sums[chain] += a[i + chain] * to_float(b[i + chain]);
  }
  for (; i < size; ++i) sums[0] += a[i] * to_float(b[i]);
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

class Backward : Pass {
 public:
  Backward(const Layer& layer, const Inputs& inputs, const Saved& saved, const View& grad_output, Rule rule)
      : Pass(layer, inputs, grad_output, rule != Rule::kSkip), saved_(saved), grad_output_(grad_output), rule_(rule) {}

  void run(const Gradients& gradients) {
    AdapterGradients adapter_gradients(*this);
    WeightGradients weight_gradients(*this);
    for (const Projection projection : shape.projections())
      describe(projection, gradients, adapter_gradients, weight_gradients);
    const Index intermediate = shape.intermediate_panels() * kPanel;
    for_each_wave({{&grad_inward_[kGate], kernels.operand, shape.has_gate ? intermediate : 0},
                   {&grad_inward_[kUp], kernels.operand, intermediate},
                   {&grad_products_, DType::kF32, adapters.product_width()},
                   {&routing_terms_, DType::kF32, shape.intermediate_panels() + 1}},
                  [&] {
                    gather_gradients();
                    through_down();
                    project_inward();
                    through_gate_and_up();
                    combine("backward.combine", gradients.x, false,
                            [&](Index row) { sum_routing_gradient(row, gradients.routing_weights); });
                    if (rule_ != Rule::kSkip) adapter_gradients.accumulate_wave();
                    weight_gradients.accumulate_wave();
                  });
    clear_unrouted(gradients.x, gradients.routing_weights);
    adapter_gradients.finish(rule_ == Rule::kSkip);
    weight_gradients.finish();
  }

 private:
  // 1. Each row gets its token's grad_y, unweighted, and grad_y B for the down adapter.
  //
  // The routing weight's gradient is grad_y . down(h), but down(h) is not saved. It equals
  //   h . (grad_y W)  +  scale (grad_y B) . (A h)  +  grad_y . bias,
  // whose last two terms are taken here, and whose first comes panel by panel in the next stage.
  void gather_gradients() {
    for_each_rows("backward.gather", shape.hidden, [this](Gemm& gemm, Index expert, Range rows) {
      const Adapter& adapter = adapters[kDown];
      const float* bias = weights.bias(expert, kDown);
      gather(rows);
      const Projecting stage{shape.projections().last(1), Direction::kBackward, expert, rows};
      if (adapter) project(gemm, stage, kDown, gathered, grad_products(adapter, rows.begin));
      for (Index row = rows.begin; row < rows.end; ++row) {
        float term = bias != nullptr ? dot(bias, token_rows(grad_output_, row).row<Bf16>(0), shape.hidden) : 0;
        if (adapter) {
          term += adapter.scale * dot(grad_products(adapter, row).row<float>(0),
                                      saved_products(adapter, row).row<float>(0), adapter.rank);
        }
        routing_terms_.floats(row)[shape.intermediate_panels()] = term;
      }
    });
  }

  // 2. h's gradient, then the gate's and the up projection's, a panel at a time. h itself is recomputed.
  void through_down() {
    const Adapter& adapter = adapters[kDown];
    const bool through_adapter = adapter && rule_ == Rule::kExact;
    for_each_block("backward.down", shape.projections().last(1), Direction::kBackward, [&](ExpertBlock& block) {
      block.add_weights(kDown, gathered);
      if (through_adapter) add_adapter(block, kDown).output = 1;
      const auto epilogue = [&](const Tile& tile) { through_activation(block, tile, through_adapter); };
      block.multiply({}, std::cref(epilogue));
    });
  }

  void through_activation(const ExpertBlock& block, const Tile& tile, bool through_adapter) const {
    const Index row = block.row();
    const Index column = tile.panel * kPanel;
    std::array<float, kRowBlock> dots;  // NOLINT(*-member-init): written by the kernel
    kernels.activate_backward(layer.activation(), {.saved = preactivations(saved_, block, tile.panel),
                                                   .grad_base = tile.sums[0].row<float>(0),
                                                   .grad_lora = through_adapter ? tile.sums[1].row<float>(0) : nullptr,
                                                   .row_weights = routing.weight_of_row() + row,
                                                   .rows = block.rows(),
                                                   .hidden = activated.from(row, column),
                                                   .grad_gate = grad_inward_[kGate].from(row, column),
                                                   .grad_up = grad_inward_[kUp].from(row, column),
                                                   .dots = dots.data()});
    for (Index i = 0; i < block.rows(); ++i) routing_terms_.floats(row + i)[tile.panel] = dots[i];
  }

  // 3. grad B for the gate and up adapters; their sum, where they share an A.
  void project_inward() {
    if (rule_ == Rule::kSkip || (!adapters[kGate] && !adapters[kUp])) return;
    for_each_rows("backward.project", shape.intermediate, [this](Gemm& gemm, Index expert, Range rows) {
      const Projecting stage{shape.inward(), Direction::kBackward, expert, rows};
      for (const Projection projection : shape.inward()) {
        const Adapter& adapter = adapters[projection];
        if (adapter) project(gemm, stage, projection, grad_inward_[projection], grad_products(adapter, rows.begin));
      }
    });
  }

  // 4. Each pool's share of x's gradient.
  void through_gate_and_up() {
    for_each_result_block("backward.gate_up", shape.inward(), Direction::kBackward, [this](ExpertBlock& block) {
      for (const Projection projection : shape.inward()) block.add_weights(projection, grad_inward_[projection]);
      for (const Projection projection : shape.inward()) {
        if (adapters[projection].owns_a && rule_ != Rule::kSkip && block.adds_whole_terms())
          add_adapter(block, projection);
      }
      block.multiply(results[block.pool_of_result()].from(block.row()));
    });
  }

  // dropout(scale (grad B) A)
  Term& add_adapter(ExpertBlock& block, Projection projection) const {
    const Adapter& adapter = adapters[projection];
    Term& term = block.add_adapter(lora_operand(adapter, block.row()), adapter.a(block.expert()));
    term.mask = adapters.mask(projection, block.row());
    return term;
  }

  void sum_routing_gradient(Index row, const View& grad_routing_weights) const {
    const float* terms = routing_terms_.floats(row);
    static_cast<float*>(grad_routing_weights.data)[routing.slot_of_row()[row]] =
        std::accumulate(terms, terms + shape.intermediate_panels() + 1, 0.0F);
  }

  // 5. What the adapters' and the trained weights' gradients are made of.
  void describe(Projection projection, const Gradients& gradients, AdapterGradients& adapter_gradients,
                WeightGradients& weight_gradients) const {
    const Adapter& adapter = adapters[projection];
    const bool is_down = projection == kDown;
    const auto input = [this, is_down](Index row) { return is_down ? activated.from(row) : token_rows(inputs.x, row); };
    const auto grad_out = [this, is_down, projection](Index row) {
      return is_down ? token_rows(grad_output_, row) : grad_inward_[projection].from(row);
    };
    adapter_gradients.add(
        projection, false, gradients.adapters[projection].a,
        [this, &adapter](Index row) { return grad_products(adapter, row); }, input);
    adapter_gradients.add(
        projection, true, gradients.adapters[projection].b,
        [this, &adapter](Index row) { return saved_products(adapter, row); }, grad_out);
    weight_gradients.add(projection, gradients.trained[projection], grad_out, input);
  }

  Rows saved_products(const Adapter& adapter, Index row) const {
    return saved_.lora_products.rows().from(row, adapter.product_column);
  }
  Rows grad_products(const Adapter& adapter, Index row) const {
    return grad_products_.from(row, adapter.product_column);
  }

  const Saved& saved_;
  const View& grad_output_;
  Rule rule_;
  std::array<WaveRows, 2> grad_inward_;  // operands, intermediate-wide, times the routing weight
  WaveRows grad_products_;               // FP32, rank-wide: each projection's output gradient times its B
  WaveRows routing_terms_;               // FP32: one for each intermediate panel, then one for the rest
};

}  // namespace

void run_backward(const Layer& layer, const Inputs& inputs, const Saved& saved, const View& grad_output, Rule rule,
                  const Gradients& gradients) {
  Backward(layer, inputs, saved, grad_output, rule).run(gradients);
}

}  // namespace kt
