#pragma once

#include <functional>
#include <span>

#include "gemm/gemm.h"
#include "moe/adapters.h"
#include "moe/layer.h"
#include "moe/schedule.h"
#include "moe/scratch.h"

namespace kt {

// Gives the rows of a pass from a first one on.
using RowSource = std::function<Rows(Index first_row)>;

// Some rows of one expert, and some panels of their product with one pool's slice of its weights.
class ExpertBlock {
 public:
  ExpertBlock(const CallWeights& weights, Direction direction, Projection first, Gemm& gemm, const Task& task,
              Index expert_rows)
      : weights_(weights), direction_(direction), first_(first), gemm_(gemm), task_(task), expert_rows_(expert_rows) {}

  int pool() const { return task_.pool; }
  Index expert() const { return task_.item; }
  Index row() const { return task_.rows.begin; }
  Index rows() const { return task_.rows.size(); }

  // Pools hold partial sums of a hidden-wide panel. One of them, in rotation, adds the terms that belong to no slice.
  bool adds_whole_terms() const { return expert() % weights_.slice_count() == pool(); }

  // Each returns its term, for the caller to add to. The base weights come first.
  Term& add_weights(Projection projection, const WaveRows& a);
  Term& add_adapter(Rows a, const Matrix& factor);

  // Into `c`, or through `epilogue`.
  void multiply(Rows c, std::function<void(const Tile&)> epilogue = {}) const;

 private:
  const CallWeights& weights_;
  Direction direction_;
  Projection first_;
  Gemm& gemm_;
  const Task& task_;
  Index expert_rows_;
  std::array<Term, kMaxTerms> terms_;
  Index term_count_ = 0;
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
  void for_each_rows(const char* stage, Index depth, const std::function<void(Gemm&, Index expert, Range rows)>& body);
  void for_each_block(const char* stage, std::span<const Projection> projections, Direction direction,
                      const std::function<void(ExpertBlock&)>& body);
  void for_each_task(const char* stage, const Queues& queues, const std::function<void(Gemm&, const Task&)>& body);

  // Makes the rows' tokens readable through `gathered`, by copying them unless the tier can take them where they lie.
  void gather(Range rows) const;
  // The rows of `tokens`, where they lie.
  Rows token_rows(const View& tokens, Index first_row) const;

  // Rank-wide FP32 `products` of some rows with a factor of `projection`'s adapter: going forward A, and backward B.
  // They are also scaled into `lora_operands`. The stage takes that factor of each of `projections`.
  struct Projecting {
    std::span<const Projection> projections;
    Direction direction;
    Index expert;
    Range rows;
  };
  void project(Gemm& gemm, const Projecting& stage, Projection projection, const WaveRows& input, Rows products) const;
  Rows lora_operand(const Adapter& adapter, Index row) const { return lora_operands.from(row, adapter.operand_column); }

  // Where a block's panel lies among the saved pre-activations: [expert][panel][row][saved width].
  Bf16* preactivations(const Saved& saved, const ExpertBlock& block, Index panel) const;

  // Adds this wave's `results` to their tokens, in expert order, each times its routing weight if `weighted`.
  // A token goes to `output` with its last row. `on_row` is called once for each row.
  void combine(const char* stage, const View& output, bool weighted, const std::function<void(Index row)>& on_row = {});
  // Zeroes `output` for tokens without a row, and `slot_values`, if given, for slots without one.
  void clear_unrouted(const View& output, const View& slot_values = {});

  const Layer& layer;
  const CallWeights weights;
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
  Matrix factor(Projection projection, Direction direction, Index expert) const;
  void combine_token(Index first_row, const View& output, bool weighted, Gemm& gemm) const;

  const View& tokens_;
  bool reads_in_place_;
  WaveScratch scratch_;
  const Wave* wave_ = nullptr;
  Buffer sums_;  // FP32 [tokens, hidden], for tokens whose rows lie in several waves
};

}  // namespace kt
