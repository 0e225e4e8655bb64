#include "gemm/gemm.h"

#include <algorithm>
#include <optional>

#include "gemm/fed_product.h"
#include "gemm/int16_product.h"
#include "gemm/left_side.h"
#include "gemm/lookahead.h"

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
                                            .a = LeftSide(kernels_, term, plan.method, rows),
                                            .starts_output = !std::exchange(started[term.output], true)};
      planned.shares_a = index > 0 && has_same_a(index);
      planned.a_offset = planned.shares_a ? planned_[index - 1].a_offset : left_bytes;
      if (!planned.shares_a) left_bytes += planned.blocks * planned.a.bytes(plan.block);
      if (streamed_ == index && depth.size() >= planned_[0].depth.size()) ++streamed_;
    }
    // Converting A to integers costs as much as multiplying it by a panel, so it is worth much room to do that once.
    if (left_bytes > std::ssize(left_) && takes_integers(planned_[0].plan.method)) left_ = large_left_scratch();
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
      return std::tuple(term.a.data, term.a.index, term.a_mask.row_keys, planned.plan.method, planned.plan.block,
                        planned.depth.begin, planned.depth.end);
    };
    const Term& term = product_.terms[index];
    const bool takes_scales_of_b =
        planned_[index].plan.method == Method::kInt8 && term.direction == Direction::kBackward;
    return key(index) == key(index - 1) && !term.a_is_transposed && !takes_scales_of_b;
  }

  Range group_from(Index panel, Range panels) const { return {panel, lesser(panel + group_, panels.end)}; }
  // Those that one call of a kernel takes.
  Range panels_at(const Position& at) const {
    const bool together = planned_[at.term].plan.method == Method::kPipelined &&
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
    return prefetch_plain(gemm_.queue_, next.b->submatrix(next.direction, next.panels, next.depth), runs, streams());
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
                         .stops_at_l2 = kernels_.stops_at_l2};
    if (term.bias != nullptr && at.block == 0) {
      kernels_.copy({const_cast<float*>(term.bias) + column, DType::kF32, 0}, sums, product.rows, product.width,
                    product.width, 1);
      product.accumulate = true;
    }
    const bool masked = term.mask.row_keys != nullptr;
    const bool adds_later = masked && std::exchange(product.accumulate, false);
    if (adds_later) product.c = {space_.term, DType::kF32, kPanel};

    if (term.b.is_plain()) {
      multiply_plain(at, product, depth);
    } else if (planned.plan.method == Method::kPipelined) {
      multiply_pipelined(at, product, depth);
    } else {
      multiply_packed(at, product, depth);
    }

    if (masked) kernels_.drop(product.c, product.rows, product.width, term.mask.from(rows_.begin, column));
    for (Index row = 0; adds_later && row < product.rows; ++row)
      add_row(product.c.from(row), sums.from(row), product.width);
    gemm_.worker_.work.flops +=
        2 * panels_at(at).size() * product.rows * round_up(depth.size(), kernels_.depth_multiple) * product.width;
  }

  void add_row(Rows term, Rows sums, Index width) const {
    constexpr std::array kOnes{1.0F, 1.0F};
    const std::array<const float*, 2> both{sums.row<float>(0), term.row<float>(0)};
    kernels_.sum_rows(both.data(), kOnes.data(), std::ssize(both), width, sums);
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

  Index streams() const { return kernels_.has_matrix_unit() ? kMatrixStreams : 1; }

  // The walks over a panel that take runs from the prefetcher.
  Index passes(Method method, Index width) const {
    constexpr Index kNarrowTileRows = 8;
    if (method == Method::kInRegisters) return 1;
    if (method == Method::kInt8) return kernels_.int8->passes(rows_.size());
    if (method == Method::kInt16) return kernels_.int16->passes(rows_.size());
    return width < kPanel && !kernels_.has_matrix_unit() ? ceil_div(rows_.size(), kNarrowTileRows)
                                                         : kernels_.passes(rows_.size());
  }

  void multiply_plain(const Position& at, PanelProduct& block, Range depth) {
    const Term& term = product_.terms[at.term];
    const Planned& planned = planned_[at.term];
    const bool forward = term.direction == Direction::kForward;
    const bool fed = planned.plan.method == Method::kFed;
    const Index walks = passes(planned.plan.method, block.width) + (fed ? 1 : 0);
    const Index runs = depth.size() % kPanel == 0 ? depth.size() / kPanel * walks : 0;
    Prefetcher prefetcher = at.term < streamed_ ? prefetch_plain_after(at, runs) : Prefetcher();
    pace_queue(block, walks * ceil_div(depth.size(), kPanel));
    for_each_step(planned, block, depth, [&](PanelProduct& product, Range step) {
      Submatrix part = term.b.submatrix(term.direction, {at.panel, at.panel + 1}, step);
      if (fed) return multiply_fed_by_rows(kernels_, product, part.rows, term.direction, prefetcher);
      if (term.b_mask.row_keys != nullptr) {
        const Rows masked{space_.staging, part.rows.type, kPanel};
        kernels_.copy(std::exchange(part.rows, masked), masked, part.count, part.length, part.length, 1);
        kernels_.drop(masked, part.count, part.length, term.b_mask.from(step.begin, at.panel * kPanel));
      }
      product.depth = round_up(step.size(), kernels_.depth_multiple);
      product.panel = space_.panel;
      (forward ? kernels_.pack_columns : kernels_.pack_rows)(
          {part.rows, step.size(), forward ? part.count : part.length, space_.panel, product.depth, product.width});
      multiply_panel(planned, product, step, prefetcher);
    });
  }

  void multiply_packed(const Position& at, PanelProduct& block, Range depth) {
    const Term& term = product_.terms[at.term];
    const Planned& planned = planned_[at.term];
    const Method method = planned.plan.method;
    const bool transposed = term.direction == Direction::kBackward;
    const CodedBlocks all = term.b.blocks(term.direction, at.panel, depth);
    const Region region = at.term < streamed_ ? region_after(at) : Region();
    const CodedBlocks next = region.b != nullptr && !region.b->is_plain() ? region.blocks() : CodedBlocks();
    const bool packs = method == Method::kInt8
                           ? !kernels_.int8->reads_in_place(int8_weights(term, all))
                           : (transposed || all.code != Code::kBf16) && method != Method::kInRegisters;
    const bool turns = method == Method::kInt16 && transposed && all.code == Code::kBf16 &&
                       kernels_.int16->multiply_transposed != nullptr;
    const bool converts = method == Method::kInt16 && feeds_int16(term.b.format());
    // Decoding leaves idle the fill buffers that tiles need, so it does all the prefetching.
    const bool decodes_for_tiles = method == Method::kPacked && kernels_.has_matrix_unit();
    const Index walks = decodes_for_tiles ? 1 : passes(method, kPanel) + (converts ? -1 : packs && !turns ? 1 : 0);
    prefetch_scales(next);
    const bool walks_once = walks == 1 && method == Method::kInPlace && streams() == 1;
    Prefetcher prefetcher(walks_once ? just_ahead_of(all.blocks) : next.blocks, walks * all.blocks.count, streams());
    pace_queue(block, passes(method, kPanel) * all.blocks.count);
    const auto blocks_of = [&](Index first, Index end) KT_LAMBDA {
      return all.some({(first - depth.begin) / kPanel, (lesser(end, depth.end) - depth.begin) / kPanel});
    };

    for_each_step(planned, block, depth, [&](PanelProduct& product, Range step) KT_LAMBDA {
      const CodedBlocks weights = blocks_of(step.begin, step.end);
      if (method == Method::kInRegisters) return multiply_in_registers(product, weights, prefetcher);
      if (method == Method::kInt8) {
        return kernels_.int8->pack_and_multiply(product, planned.a.int8_at(step.begin), int8_weights(term, weights),
                                                space_.panel, prefetcher);
      }
      if (converts || turns) {
        return count_repeats(product, multiply_codes_in_int16(kernels_, product, planned.a.int16_at(step.begin),
                                                              weights, transposed, space_.panel, prefetcher));
      }
      if (method == Method::kFed) return multiply_fed_by_blocks(kernels_, product, weights.blocks, prefetcher);
      if (method == Method::kFused) return kernels_.multiply_packing(product, weights, transposed, prefetcher);
      if (packs) kernels_.pack_blocks(weights, transposed, space_.panel, prefetcher);
      product.panel = packs ? space_.panel : reinterpret_cast<const Bf16*>(weights.blocks.first);
      multiply_panel(planned, product, step, prefetcher);
    });
  }

  void multiply_in_registers(const PanelProduct& product, const CodedBlocks& weights, Prefetcher& prefetcher) const {
    for (Index row = 0; !product.accumulate && row < product.rows; ++row)
      std::fill_n(product.c.row<float>(row), kPanel, 0.0F);
    gemm_.queue_.fetch(gemm_.queue_.size());
    kernels_.multiply_codes(weights, {product.a, product.c, product.rows}, prefetcher);
  }

  // Only a thread's first block, or one with a deeper step than was foreseen, has to pack its own first panel.
  void multiply_pipelined(Position at, PanelProduct product, Range depth) {
    const Term& term = product_.terms[at.term];
    const Planned& planned = planned_[at.term];
    const Range panels = panels_at(at);
    const CodedBlocks weights = term.b.blocks(term.direction, at.panel, depth);
    Pipeline pipeline{.weights = {weights, panels.size()},
                      .following = {},
                      .transposed = term.direction == Direction::kBackward,
                      .step = planned.plan.step,
                      .c_step = product_.c.data != nullptr ? kPanel : outputs_ * rows_.size() * kPanel,
                      .panels = {space_.pipeline[gemm_.half_], space_.pipeline[gemm_.half_ ^ 1]}};
    at.panel = panels.end - 1;
    const Region next = at.term < streamed_ ? region_after(at) : Region();
    if (next.b != nullptr && !next.b->is_plain() && next.b->format() == term.b.format() &&
        next.direction == term.direction) {
      pipeline.following = {next.blocks(), pipeline.transposed ? next.panels.size() : 1};
      prefetch_scales(pipeline.following.first);
    }

    const auto first_step = [&](const CodedBlocks& of) {
      return of.some({0, lesser(of.blocks.count, pipeline.step / kPanel)});
    };
    const CodedBlocks first = first_step(weights);
    const Blocks& packed = gemm_.packed_;
    if (packed.first != first.blocks.first || packed.count < first.blocks.count ||
        gemm_.packed_direction_ != term.direction) {
      Prefetcher nothing;
      kernels_.pack_blocks(first, pipeline.transposed, pipeline.panels[0], nothing);
    }
    product.a = planned.a.rows_at(depth.begin);
    pace_queue(product, kernels_.passes(product.rows) * weights.blocks.count * panels.size());
    kernels_.multiply_pipelined(product, pipeline);
    gemm_.half_ ^= ceil_div(depth.size(), pipeline.step) * panels.size() & 1;
    gemm_.packed_ = first_step(pipeline.following.first).blocks;
    gemm_.packed_direction_ = term.direction;
  }

  KT_INLINE void multiply_panel(const Planned& planned, const PanelProduct& product, Range step,
                                Prefetcher& prefetcher) const {
    if (planned.plan.method != Method::kInt16) return kernels_.multiply(product, prefetcher);
    count_repeats(product, multiply_in_int16(kernels_, product, planned.a.int16_at(step.begin), prefetcher));
  }

  void count_repeats(const PanelProduct& product, Index rows) const {
    gemm_.worker_.work.flops += 2 * rows * product.depth * kPanel;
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
