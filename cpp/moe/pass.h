#pragma once

#include <functional>
#include <span>

#include "moe/engine.h"
#include "moe/scratch.h"
#include "moe/sweep.h"

namespace kt {

// Some rows of one expert and one panel of output columns, in one sweep.
class PanelStep {
 public:
  PanelStep(const Sweep& sweep, Engine& engine, Index panel, Index expert_rows)
      : sweep_(sweep), engine_(engine), panel_(panel), expert_rows_(expert_rows) {}

  const Sweep& sweep() const { return sweep_; }
  Engine& engine() const { return engine_; }
  int pool() const { return sweep_.task().pool; }
  Index expert() const { return sweep_.task().item; }
  Index row() const { return sweep_.task().rows.begin; }
  Index rows() const { return sweep_.task().rows.size(); }
  Index panel() const { return panel_; }
  Index column() const { return panel_ * kPanel; }

  // Pools hold partial sums of a hidden-wide panel. One of them, in turn, adds the terms that belong to no slice.
  bool adds_whole_terms() const { return expert() % sweep_.weights().slice_count() == pool(); }

  // c (+)= a x this pool's weights, adding also to the sweeps before. Call it for each of the sweep's projections, in
  // their order.
  void multiply(Projection projection, Rows a, Rows c, bool accumulate) const;

 private:
  const Sweep& sweep_;
  Engine& engine_;
  Index panel_;
  Index expert_rows_;
};

// What forward and backward share: the routing, the adapters, and the ways to run a stage on the current wave.
//
// Both have one form. Gather rows; multiply them into the intermediate dimension; multiply that back into the hidden
// one, as one partial result for each pool and row; and sum each token's results.
class Pass {
 public:
  // `tokens` are what it gathers.
  Pass(const Layer& layer, Runtime::Lease& lease, const Inputs& inputs, const View& tokens, bool needs_inward_adapters);

  // Gives the buffers their scratch, then calls `stages` for each wave.
  void for_each_wave(std::vector<WaveScratch::Request> buffers, const std::function<void()>& stages);
  const Wave& wave() const { return *wave_; }

  // `body` gets some rows of one expert, and does about `depth` x kPanel multiply-adds for each.
  void for_each_rows(const char* stage, Index depth,
                     const std::function<void(Engine&, Index expert, Range rows)>& body);
  void for_each_panel(const char* stage, std::span<const Projection> projections, Direction direction,
                      const std::function<void(const PanelStep&)>& body);
  void for_each_task(const char* stage, const Queues& queues, const std::function<void(Engine&, const Task&)>& body);

  // Makes the rows' tokens readable through `gathered`, by copying them unless the tier can take them where they lie.
  void gather(Range rows) const;
  // The rows of `tokens`, where they lie.
  Rows token_rows(const View& tokens, Index first_row) const;

  // In a stage over rows that takes a factor of each of `projections`: the one that follows that of `projection`.
  using Factor = Dense (*)(const Adapter&, Index expert);
  Dense factor_after(Engine& engine, std::span<const Projection> projections, Projection projection, Index expert,
                     Factor factor) const;

  // Scales an adapter's FP32 rank-wide products into `lora_operands`.
  void scale_products(const Adapter& adapter, Rows products, Range rows) const;
  Rows lora_operand(const Adapter& adapter, Index row) const { return lora_operands.from(row, adapter.operand_column); }

  // Where a row's panel lies among the saved pre-activations: [expert][panel][row][saved width].
  Bf16* preactivations(const Saved& saved, const PanelStep& step) const;

  // Adds this wave's `results` to their tokens, in expert order, each times its routing weight if `weighted`.
  // A token goes to `output` with its last row. `on_row` is called once for each row.
  void combine(const char* stage, const View& output, bool weighted, const std::function<void(Index row)>& on_row = {});
  // Zeroes `output` for tokens without a row, and `slot_values`, if given, for slots without one.
  void clear_unrouted(const View& output, const View& slot_values = {});

  const Layer& layer;
  const ExpertWeights& weights;
  const ExpertShape& shape;
  const Kernels& kernels;
  Runtime::Lease& lease;
  const Inputs& inputs;
  const Routing routing;
  const Adapters adapters;

  WaveRows gathered;              // operands, hidden-wide
  WaveRows activated;             // operands, intermediate-wide
  WaveRows lora_operands;         // operands, rank-wide
  std::vector<WaveRows> results;  // FP32, hidden-wide, for each pool

 private:
  void combine_token(Index first_row, const View& output, bool weighted, Engine& engine) const;

  const View& tokens_;
  bool reads_in_place_;
  WaveScratch scratch_;
  const Wave* wave_ = nullptr;
  Buffer sums_;  // FP32 [tokens, hidden], for tokens whose rows lie in several waves
};

}  // namespace kt
