#include "gemm/gemm.h"

#include <algorithm>
#include <optional>

#include "gemm/plan.h"

namespace kt {

// The loops over one block of a product's rows: groups of panels, terms, blocks of the depth, panels, steps.
class Gemm::Loops {
 public:
  Loops(Gemm& gemm, const Product& product, Range rows)
      : gemm_(gemm),
        kernels_(gemm.kernels_),
        space_(gemm.space_),
        product_(product),
        rows_(rows),
        term_count_(std::ssize(product.terms)),
        outputs_(output_count(product)),
        group_(plan_group(kernels_, product)) {
    std::array<bool, kMaxOutputs> started{product.accumulate};
    Index left_bytes = 0;
    for (Index index = 0; index < term_count_; ++index) {
      const Term& term = product.terms[index];
      const Plan plan = plan_term(kernels_, product, term);
      const Range depth = term.b.depth(term.direction);
      Planned& planned = planned_[index] = {.plan = plan,
                                            .depth = depth,
                                            .blocks = ceil_div(depth.size(), plan.block),
                                            .a = LeftSide(kernels_, term, plan.left, rows),
                                            .starts_output = !std::exchange(started[term.output], true)};
      planned.shares_a = index > 0 && has_same_a(index);
      planned.a_offset = planned.shares_a ? planned_[index - 1].a_offset : left_bytes;
      if (!planned.shares_a) left_bytes += planned.blocks * planned.a.bytes(plan.block);
      if (streamed_ == index && depth.size() >= planned_[0].depth.size()) ++streamed_;
    }
    // Converting A to integers costs as much as multiplying it by a panel, so it is worth much room to do that once.
    if (left_bytes > std::ssize(left_) && is_integer(planned_[0].plan.left)) left_ = large_left_scratch();
    keeps_a_ = left_bytes <= std::ssize(left_);
  }

  void run() {
    Position at{.group = group_from(product_.panels.begin, product_.panels), .panel = product_.panels.begin};
    do {
      if (at.panel == at.group.begin) select_a(at);
      const Range panels = panels_at(at);
      if (at.term + 1 == streamed_ && at.block == std::max<Index>(planned_[at.term].blocks - 2, 0))
        enqueue_shallow_terms(panels);
      multiply_block(at);
      const bool ends = at.term + 1 == term_count_ && ends_term(at) && product_.epilogue;
      for (at.panel = panels.begin; ends && at.panel < panels.end; ++at.panel) {
        product_.epilogue({rows_, at.panel, {sums_of(at, 0), sums_of(at, 1)}});
      }
      at.panel = panels.end - 1;
    } while (advance(at, term_count_));
  }

 private:
  struct Planned {
    Plan plan;
    Range depth;
    Index blocks = 0;
    LeftSide a;
    bool starts_output = false;
    bool shares_a = false;  // with the term before
    Index a_offset = 0;     // in scratch, if all of A is kept there
  };

  struct Position {
    Range group;
    Index term = 0;
    Index block = 0;
    Index panel = 0;
  };

  bool has_same_a(Index index) const {
    const auto key = [this](Index i) {
      const Term& term = product_.terms[i];
      const Planned& planned = planned_[i];
      return std::tuple(term.a.data, term.a.index, term.a_mask.row_keys, planned.plan.method.index(),
                        planned.plan.block, planned.depth.begin, planned.depth.end);
    };
    const Term& term = product_.terms[index];
    const bool takes_scales_of_b =
        planned_[index].plan.left == LeftForm::kInt8 && term.direction == Direction::kBackward;
    return key(index) == key(index - 1) && !term.a_is_transposed && !takes_scales_of_b;
  }

  Range group_from(Index panel, Range panels) const { return {panel, lesser(panel + group_, panels.end)}; }
  // Those that one call of a kernel takes.
  Range panels_at(const Position& at) const {
    const bool together = std::holds_alternative<methods::Pipelined>(planned_[at.term].plan.method) &&
                          product_.terms[at.term].direction == Direction::kBackward;
    return together ? at.group : Range{at.panel, at.panel + 1};
  }
  bool ends_term(const Position& at) const { return at.block + 1 == planned_[at.term].blocks; }

  // Over the first `terms` terms. False at the end.
  bool advance(Position& at, Index terms) const {
    if (++at.panel < at.group.end) return true;
    if (++at.block == planned_[at.term].blocks) {
      at.block = 0;
      if (++at.term == terms) at = {group_from(at.group.end, product_.panels)};
    }
    at.panel = at.group.begin;
    return at.panel < product_.panels.end;
  }

  Range depth_at(const Position& at) const {
    const Planned& planned = planned_[at.term];
    const Index first = planned.depth.begin + at.block * planned.plan.block;
    return {first, lesser(first + planned.plan.block, planned.depth.end)};
  }

  // The next block of a deep term, from its panel to the end of its group.
  Region region_after(Position at) {
    if (advance(at, streamed_)) {
      const Term& term = product_.terms[at.term];
      return {&term.b, term.direction, {at.panel, at.group.end}, depth_at(at)};
    }
    if (!product_.upcoming || rows_.end < product_.rows) return {};
    const Upcoming& next = upcoming_ ? *upcoming_ : upcoming_.emplace(product_.upcoming());
    if (next.panels.size() == 0) return {};
    const Range depth = next.b.depth(next.direction);
    return {&next.b,
            next.direction,
            group_from(next.panels.begin, next.panels),
            {depth.begin, lesser(depth.begin + planned_[0].plan.block, depth.end)}};
  }

  // Where a group's panels lie side by side in B's rows, each fetches its share of the next group's rows.
  Prefetcher prefetch_plain_after(Position at, Index runs) {
    const bool by_rows = product_.terms[at.term].direction == Direction::kBackward;
    const Range group = at.group;
    const Index panel = by_rows ? std::exchange(at.panel, group.end - 1) : at.panel;
    Region next = region_after(at);
    if (next.b == nullptr || !next.b->is_plain()) return {};
    if (by_rows) {
      next.depth = next.depth.part(panel - group.begin, group.size());
    } else {
      next.panels.end = next.panels.begin + 1;
    }
    return prefetch_plain(gemm_.queue_, next.b->submatrix(next.direction, next.panels, next.depth), runs,
                          kernels_.tuning.streams);
  }

  void enqueue_shallow_terms(Range panels) const {
    for (Index index = streamed_; index < term_count_; ++index) {
      const Term& term = product_.terms[index];
      const Range all = planned_[index].depth;
      if (term.b.is_plain())
        enqueue(gemm_.queue_,
                term.b.submatrix(term.direction, panels, {all.begin, lesser(all.begin + kPanel, all.end)}));
    }
  }

  // Lets `walks` walks over a block of the depth empty the queue.
  void pace_queue(PanelProduct& product, Index walks) const {
    product.queue = &gemm_.queue_;
    product.queue_pace = gemm_.queue_.size() == 0 ? 0 : ceil_div(static_cast<Index>(gemm_.queue_.size()), walks);
  }

  void select_a(const Position& at) {
    Planned& planned = planned_[at.term];
    const Index offset = keeps_a_ ? planned.a_offset + at.block * planned.a.bytes(planned.plan.block) : 0;
    const bool packs = !keeps_a_ || (at.group.begin == product_.panels.begin && !planned.shares_a);
    planned.a.select(depth_at(at), left_.data() + offset, packs, space_);
  }

  // A panel that is finished in one go takes the first place, which is still in L1.
  Rows sums_of(const Position& at, Index output) const {
    if (product_.c.data != nullptr) return product_.c.from(rows_.begin, at.panel * kPanel);
    const Index place =
        term_count_ == 1 && planned_[0].blocks == 1 && panels_at(at).size() == 1 ? 0 : at.panel - at.group.begin;
    return {space_.sums + (place * outputs_ + output) * rows_.size() * kPanel, DType::kF32, kPanel};
  }

  void multiply_block(const Position& at) {
    const Term& term = product_.terms[at.term];
    const Planned& planned = planned_[at.term];
    const Range depth = depth_at(at);
    const Index column = at.panel * kPanel;
    const Rows sums = sums_of(at, term.output);
    PanelProduct product{.a = {},
                         .panel = nullptr,
                         .c = sums,
                         .rows = rows_.size(),
                         .depth = 0,
                         .width = lesser(kPanel, round_up(product_.width - column, kWidthMultiple)),
                         .accumulate = at.block > 0 || !planned.starts_output,
                         .whole_depth = planned.depth.size(),
                         .stops_at_l2 = kernels_.tuning.stops_at_l2};
    if (term.bias != nullptr && at.block == 0) {
      kernels_.copy({const_cast<float*>(term.bias) + column, DType::kF32, 0}, sums, product.rows, product.width,
                    product.width, 1);
      product.accumulate = true;
    }
    const bool masked = term.mask.row_keys != nullptr;
    const bool adds_later = masked && std::exchange(product.accumulate, false);
    if (adds_later) product.c = {space_.term, DType::kF32, kPanel};

    Call call{kernels_, space_, gemm_.worker_, term, planned.a, at.panel};
    std::visit([&](auto method) KT_LAMBDA { multiply(method, at, call, product, depth); }, planned.plan.method);

    if (masked) kernels_.drop(product.c, product.rows, product.width, term.mask.from(rows_.begin, column));
    for (Index row = 0; adds_later && row < product.rows; ++row)
      kernels_.add_rows(sums.row<float>(row), product.c.row<float>(row), product.width, sums.from(row));
    gemm_.worker_.work.flops +=
        2 * panels_at(at).size() * product.rows * round_up(depth.size(), kernels_.depth_multiple) * product.width;
  }

  // Calls `body(step)` with `product` set for each step.
  template <class Body>
  KT_INLINE void for_each_step(const Planned& planned, PanelProduct product, Range depth, const Body& body) const {
    for (Index first = depth.begin; first < depth.end; first += planned.plan.step, product.accumulate = true) {
      const Range step{first, lesser(first + planned.plan.step, depth.end)};
      product.a = planned.a.rows_at(first);
      product.depth = step.size();
      body(product, step);
    }
  }

  template <class M>
  void multiply(M /*method*/, const Position& at, Call& call, PanelProduct& block, Range depth) {
    if constexpr (requires { &M::multiply_plain; }) {
      if (call.term.b.is_plain()) return multiply_plain<M>(at, call, block, depth);
    }
    const CodedBlocks all = call.term.b.blocks(call.term.direction, at.panel, depth);
    const Region region = at.term < streamed_ ? region_after(at) : Region();
    const CodedBlocks next = region.blocks();
    const Index passes = M::passes(kernels_, block.rows, kPanel);
    const Index walks = M::walks(call, all, passes);
    prefetch_scales(next);
    call.prefetcher = {M::ahead(call, all.blocks, next.blocks, walks), walks * all.blocks.count,
                       kernels_.tuning.streams};
    pace_queue(block, passes * all.blocks.count);
    for_each_step(planned_[at.term], block, depth, [&](PanelProduct& product, Range step) KT_LAMBDA {
      M::multiply(call, product, step.begin,
                  all.some({(step.begin - depth.begin) / kPanel, (step.end - depth.begin) / kPanel}));
    });
  }

  template <class M>
  void multiply_plain(const Position& at, Call& call, PanelProduct& block, Range depth) {
    const Index walks = M::plain_walks(M::passes(kernels_, block.rows, block.width));
    const Index runs = depth.size() % kPanel == 0 ? depth.size() / kPanel * walks : 0;
    if (at.term < streamed_) call.prefetcher = prefetch_plain_after(at, runs);
    pace_queue(block, walks * ceil_div(depth.size(), kPanel));
    for_each_step(planned_[at.term], block, depth,
                  [&](PanelProduct& product, Range step) KT_LAMBDA { M::multiply_plain(call, product, step); });
  }

  // This method's kernel has the loop over the steps inside it.
  void multiply(methods::Pipelined /*method*/, Position at, Call& call, PanelProduct& block, Range depth) {
    const Range panels = panels_at(at);
    const Pipeline pipeline{.weights = {call.term.b.blocks(call.term.direction, at.panel, depth), panels.size()},
                            .following = {},
                            .transposed = call.transposed(),
                            .step = planned_[at.term].plan.step,
                            .c_step = product_.c.data != nullptr ? kPanel : outputs_ * block.rows * kPanel,
                            .panels = {}};
    at.panel = panels.end - 1;
    const Region next = at.term < streamed_ ? region_after(at) : Region();
    block.a = call.a.rows_at(depth.begin);
    pace_queue(block, kernels_.passes(block.rows) * pipeline.weights.first.blocks.count * panels.size());
    methods::Pipelined::multiply_block(call, block, pipeline, next, gemm_.ahead_);
  }

  Gemm& gemm_;
  const Kernels& kernels_;
  Workspace& space_;
  const Product& product_;
  Range rows_;
  Index term_count_;
  Index outputs_;
  Index group_;
  Index streamed_ = 0;    // the leading terms, which are deep enough to prefetch for each other
  bool keeps_a_ = false;  // whether all that is packed of A fits in scratch, so that the first group packs for all
  std::span<std::byte> left_ = std::as_writable_bytes(std::span<float>(space_.left));
  std::array<Planned, kMaxTerms> planned_;
  std::optional<Upcoming> upcoming_;
};

void Gemm::run(const Product& product) {
  if (product.panels.size() == 0) return;
  const Index blocks = ceil_div(product.rows, kRowBlock);
  for (Index block = 0; block < blocks; ++block)
    Loops(*this, product, Range{0, product.rows}.part(block, blocks)).run();
}

}  // namespace kt
