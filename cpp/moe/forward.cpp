#include <algorithm>
#include <cstring>
#include <optional>

#include "moe/pass.h"
#include "moe/token_adapters.h"

namespace kt {
namespace {

class Forward : Pass {
 public:
  Forward(const Layer& layer, const Inputs& inputs, const Saved& saved)
      : Pass(layer, inputs, inputs.x, true), saved_(saved) {}

  // Takes the adapters of these inputs, in a pass that has none of its own.
  void use_token_adapters(const Inputs& adapted) { token_adapters_.emplace(static_cast<Pass&>(*this), adapted); }

  void run(const View& output) {
    for_each_wave({{&unsaved_products_, DType::kF32, saved_.lora_products ? 0 : adapters.product_width()},
                   {&gate_remainders_, DType::kBf16, remainder_width()}},
                  [&] {
                    gather_inputs();
                    gate_and_up();
                    project_activated();
                    if (!output) return;
                    down();
                    add_token_adapter_to_down();
                    combine("forward.combine", output, true);
                  });
    if (output) clear_unrouted(output);
    clear_spare_rows(saved_.preactivations);
    clear_spare_rows(saved_.lora_products);
  }

 private:
  // 1. Each row gets its token's x, and A x for the gate and up adapters.
  void gather_inputs() {
    for_each_rows("forward.gather", shape.hidden, [this](Gemm& gemm, Index expert, Range rows) {
      gather(rows);
      project_all(gemm, {shape.inward(), Direction::kForward, expert, rows}, gathered);
    });
    if (token_adapters_) token_adapters_->compute(shape.inward(), gathered.from(0));
  }

  // 2. h = act(gate(x), up(x)), a panel at a time, while both tiles are hot.
  void gate_and_up() {
    for_each_block("forward.gate_up", shape.inward(), Direction::kForward, [this](ExpertBlock& block) {
      for (const Projection projection : shape.inward()) {
        Term& term = block.add_weights(projection, gathered);
        term.output = projection;
        term.bias = weights.bias(block.expert(), projection);
      }
      for (const Projection projection : shape.inward()) {
        if (adapters[projection]) add_adapter(block, projection).output = projection;
      }
      if (has_gate_remainders(block)) {
        block.add_adapter(gate_remainders_.from(block.row()), adapters[kGate].b(block.expert())).output = kGate;
      }
      block.multiply({}, [this, &block](const Tile& tile) {
        for (const Projection projection : shape.inward()) {
          if (!token_adapters_) break;
          token_adapters_->add(projection, {block.row(), block.row() + block.rows()},
                               {tile.panel * kPanel, (tile.panel + 1) * kPanel}, tile.sums[projection]);
        }
        kernels.activate(layer.activation(), {.gate = tile.sums[kGate].row<float>(0),
                                              .up = tile.sums[kUp].row<float>(0),
                                              .rows = block.rows(),
                                              .saved = preactivations(saved_, block, tile.panel),
                                              .hidden = activated.from(block.row(), tile.panel * kPanel)});
      });
    });
  }

  // 3. A h for the down adapter, which needs all of h.
  void project_activated() {
    if (!adapters[kDown]) return;
    for_each_rows("forward.project", shape.intermediate, [this](Gemm& gemm, Index expert, Range rows) {
      project_all(gemm, {shape.projections().last(1), Direction::kForward, expert, rows}, activated);
    });
  }

  // 4. Each pool's share of down(h).
  void down() {
    for_each_result_block("forward.down", shape.projections().last(1), Direction::kForward, [this](ExpertBlock& block) {
      Term& term = block.add_weights(kDown, activated);
      if (block.adds_whole_terms()) {
        term.bias = weights.bias(block.expert(), kDown);
        if (adapters[kDown]) add_adapter(block, kDown);
      }
      block.multiply(results[block.pool_of_result()].from(block.row()));
    });
  }

  void add_token_adapter_to_down() {
    if (!token_adapters_) return;
    token_adapters_->compute(shape.projections().last(1), activated.from(0));
    token_adapters_->add(kDown, wave().rows, {0, shape.hidden}, results[0].from(0));
  }

  void project_all(Gemm& gemm, const Projecting& stage, const WaveRows& input) const {
    const Index row = stage.rows.begin;
    const Rows all = saved_.lora_products ? saved_.lora_products.rows().from(row) : unsaved_products_.from(row);
    for (const Projection projection : stage.projections) {
      const Adapter& adapter = adapters[projection];
      if (adapter.owns_a) project(gemm, stage, projection, input, all.from(0, adapter.product_column));
      if (projection == kGate) keep_gate_remainders(all.from(0, adapter.product_column), stage.rows);
    }
  }

  // The gate's gradient turns on its sign, so its absolute error counts. Where a row's rank-wide products are large,
  // what their rounding to BF16 lost becomes a term of its own. Other rows get zeros, which change no bit.
  void keep_gate_remainders(Rows products, Range rows) const {
    constexpr float kLarge = 64;
    const Adapter& adapter = adapters[kGate];
    for (Index i = 0; remainder_width() > 0 && i < rows.size(); ++i) {
      const float* exact = products.row<float>(i);
      const Bf16* rounded = lora_operand(adapter, rows.begin + i).row<Bf16>(0);
      Bf16* remainder = gate_remainders_.from(rows.begin + i).row<Bf16>(0);
      std::fill_n(remainder, remainder_width(), Bf16{});
      if (!any_reaches<std::uint16_t>(rounded, adapter.rank, 0x7fff, static_cast<std::uint16_t>(to_bf16(kLarge))))
        continue;
      for (Index j = 0; j < adapter.rank; ++j) remainder[j] = to_bf16(exact[j] * adapter.scale - to_float(rounded[j]));
    }
  }

  bool has_gate_remainders(const ExpertBlock& block) const {
    for (Index row = block.row(); remainder_width() > 0 && row < block.row() + block.rows(); ++row) {
      if (any_reaches<std::uint16_t>(gate_remainders_.from(row).data, remainder_width(), 0x7fff, 1)) return true;
    }
    return false;
  }

  Index remainder_width() const {
    return kernels.operand == DType::kBf16 ? round_up(adapters[kGate].rank, kernels.depth_multiple) : 0;
  }

  // B (scale A v) goes into the accumulator of W v.
  Term& add_adapter(ExpertBlock& block, Projection projection) const {
    const Adapter& adapter = adapters[projection];
    return block.add_adapter(lora_operand(adapter, block.row()), adapter.b(block.expert()));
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
  WaveRows gate_remainders_;
  std::optional<TokenAdapters> token_adapters_;
};

}  // namespace

void run_forward(const Layer& layer, const Inputs& inputs, const View& output, const Saved& saved) {
  if (!TokenAdapters::suits(inputs, saved)) return Forward(layer, inputs, saved).run(output);
  Inputs frozen = inputs;
  frozen.adapters = {};
  Forward forward(layer, frozen, saved);
  forward.use_token_adapters(inputs);
  forward.run(output);
}

}  // namespace kt
