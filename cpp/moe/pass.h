#pragma once

#include <functional>
#include <span>

#include "gemm/gemm.h"
#include "moe/adapters.h"
#include "moe/layer.h"
#include "moe/schedule.h"

namespace kt {

// Gives the rows of a pass from a first one on.
using RowSource = std::function<Rows(Index first_row)>;

// One row for each row of a wave, addressed by the row's number in the whole batch.
struct WaveRows {
  Rows rows;
  const Index* first_row = nullptr;  // the number of the first of `rows`

  Rows from(Index row, Index column = 0) const { return rows.from(row - *first_row, column); }
  float* floats(Index row) const { return from(row).row<float>(0); }
};

// A buffer that a pass needs in the scratch of a pool.
struct ScratchRequest {
  WaveRows* buffer;
  DType type;
  Index columns;
  int pool = kAllPools;

  Index row_bytes() const { return columns == 0 ? 0 : odd_lines(columns * size_of(type)); }
};

// The pools take turns, expert by expert, at what belongs to no slice.
inline int home_pool(Index expert, int slices) { return static_cast<int>(expert % slices); }

// Some rows of one expert, and some panels of their product with one pool's slice of its weights. A `joined` task makes
// a block of each slice, from the home pool's on, and adds them all up in that pool's results.
class ExpertBlock {
 public:
  ExpertBlock(const CallWeights& weights, Direction direction, Projection first, Gemm& gemm, const Task& task,
              Index expert_rows, int slice, bool joined)
      : weights_(weights),
        direction_(direction),
        first_(first),
        gemm_(gemm),
        task_(task),
        expert_rows_(expert_rows),
        slice_(slice),
        joined_(joined) {}

  int pool_of_result() const { return joined_ ? home_of(task_) : slice_; }
  Index expert() const { return task_.item; }
  Index row() const { return task_.rows.begin; }
  Index rows() const { return task_.rows.size(); }

  // Each slice gives a partial sum of a hidden-wide panel. One of them adds the terms that belong to no slice.
  bool adds_whole_terms() const { return slice_ == home_of(task_); }

  // Each returns its term, for the caller to add to. The base weights come first.
  Term& add_weights(Projection projection, const WaveRows& a) {
    Term& term = add_adapter(a.from(row()), weights_.matrix(slice_, expert(), projection));
    const Index elements = task_.panels.size() * kPanel * term.b.depth(direction_).size();
    gemm_.worker().work.weight_bytes += elements * bits_of(term.b.format().code) / 8;
    return term;
  }

  Term& add_adapter(Rows a, const Matrix& factor) {
    Term& term = terms_[term_count_++] = direction_ == Direction::kForward ? x_wt(a, factor) : dy_w(a, factor);
    term.a_is_padded = true;
    return term;
  }

  // Into `c`, or through `epilogue`.
  void multiply(Rows c, std::function<void(const Tile&)> epilogue = {}) const {
    const auto upcoming = [this]() -> Upcoming {
      if (const int slice = (slice_ + 1) % weights_.slice_count(); joined_ && slice != home_of(task_))
        return {weights_.matrix(slice, expert(), first_), direction_, task_.panels};
      const Task* next = gemm_.worker().tasks.peek();
      if (next == nullptr) return {};
      return {weights_.matrix(joined_ ? home_of(*next) : next->pool, next->item, first_), direction_, next->panels};
    };
    gemm_.run({.terms = std::span(terms_).first(term_count_),
               .rows = rows(),
               .width = terms_[0].b.panels(direction_).end * kPanel,
               .panels = task_.panels,
               .all_rows = expert_rows_,
               .c = c,
               .accumulate = joined_ && !adds_whole_terms(),
               .epilogue = std::move(epilogue),
               .upcoming = upcoming});
  }

 private:
  int home_of(const Task& task) const { return home_pool(task.item, weights_.slice_count()); }

  const CallWeights& weights_;
  Direction direction_;
  Projection first_;
  Gemm& gemm_;
  const Task& task_;
  Index expert_rows_;
  int slice_;
  bool joined_;
  std::array<Term, kMaxTerms> terms_;
  Index term_count_ = 0;
};

// What forward and backward share: the routing, the adapters, and the ways to run a stage on the current wave.
//
// Both have one form. Gather rows; multiply them into the intermediate dimension; multiply that back into the hidden
// one, as a partial result for each pool and row, or one result if the expert is joined; and sum each token's results.
class Pass {
 public:
  // `tokens` are what it gathers.
  Pass(const Layer& layer, const Inputs& inputs, const View& tokens, bool needs_inward_adapters);

  // Gives the buffers their scratch, then calls `stages` for each wave.
  void for_each_wave(std::vector<ScratchRequest> buffers, const std::function<void()>& stages);
  const Wave& wave() const { return wave_; }

  // `body` gets some rows of one expert, and does about `depth` x kPanel multiply-adds for each.
  void for_each_rows(const char* stage, Index depth, const std::function<void(Gemm&, Index expert, Range rows)>& body);
  void for_each_block(const char* stage, std::span<const Projection> projections, Direction direction,
                      const std::function<void(ExpertBlock&)>& body);
  // The same for the stage that fills `results`.
  void for_each_result_block(const char* stage, std::span<const Projection> projections, Direction direction,
                             const std::function<void(ExpertBlock&)>& body);
  void for_each_task(const char* stage, const Queues& queues, const std::function<void(Gemm&, const Task&)>& body,
                     const Estimate& estimate = {});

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
  Runtime::Lease lease;
  const CallWeights weights;
  const ExpertShape& shape;
  const Kernels& kernels;
  const Inputs& inputs;
  const Routing routing;
  const Adapters adapters;

  WaveRows gathered;              // operands, hidden-wide
  WaveRows activated;             // operands, intermediate-wide
  WaveRows lora_operands;         // operands, rank-wide
  std::vector<WaveRows> results;  // FP32, hidden-wide, for each pool

 private:
  Index divide_scratch(const std::vector<ScratchRequest>& requests);
  void run_blocks(const char* stage, const Wave& wave, std::span<const Projection> projections, Direction direction,
                  bool joined, const std::function<void(ExpertBlock&)>& body);
  bool is_joined(Index expert) const { return routing.rows_of_expert(expert).size() >= least_joined_rows_; }
  std::span<const WaveRows> results_of(Index row) const;
  Matrix factor(Projection projection, Direction direction, Index expert) const;
  void combine_token(Index first_row, const View& output, bool weighted, Gemm& gemm) const;

  const View& tokens_;
  bool reads_in_place_;
  Wave wave_;
  Index least_joined_rows_ = kMaxSlots + 1;
  Buffer sums_;  // FP32 [tokens, hidden], for tokens whose rows lie in several waves
};

// Layer::forward and Layer::backward, on checked arguments.
void run_forward(const Layer& layer, const Inputs& inputs, const View& output, const Saved& saved);
void run_backward(const Layer& layer, const Inputs& inputs, const Saved& saved, const View& grad_output, Rule rule,
                  const Gradients& gradients);

}  // namespace kt
