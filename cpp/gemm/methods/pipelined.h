// Each step's panel is packed during the step before. The kernel takes a whole block of the depth, and going backward
// a whole group of panels.
#pragma once

#include "gemm/strategy.h"

namespace kt::methods {

struct Pipelined : Strategy {
  // It takes two tiles of rows to hide the packing. A group's panels have no sums of their own, to start from a bias or
  // to mask.
  static bool suits(const Planning& of) {
    constexpr Index kLeastRows = 8;
    const bool sums_alone = of.forward || (of.term.bias == nullptr && of.term.mask.row_keys == nullptr);
    const Format& format = of.term.b.format();
    const bool has_whole_bands = format.group_columns % kPipelinedGroupMultiple == 0 && !format.reordered;
    return of.kernels.multiply_pipelined != nullptr && !of.plain && of.rows >= kLeastRows && sums_alone &&
           has_whole_bands;
  }
  static Index step(const Planning& of) { return of.step_among(of.tuning.pipelined, kMaxPipelinedStep); }
  static bool takes_deep_blocks(const Planning& /*of*/) { return true; }
  // Few rows wait for memory, which serves a row of blocks faster than a column.
  static Index group(const Planning& of) {
    if (of.forward) return Strategy::group(of);
    return !of.coded && of.rows <= of.tuning.waiting_rows ? kGroupPanels / 2 : 1;
  }

  // Only a thread's first block, or one with a deeper step than was foreseen, has to pack its own first panel.
  static void multiply_block(Call& call, const PanelProduct& product, Pipeline pipeline, const Region& next,
                             PackedAhead& ahead) {
    const Term& term = call.term;
    pipeline.panels[0] = call.space.pipeline[ahead.half];
    pipeline.panels[1] = call.space.pipeline[ahead.half ^ 1];
    if (next.is_packed() && next.b->format() == term.b.format() && next.direction == term.direction) {
      pipeline.following = {next.blocks(), pipeline.transposed ? next.panels.size() : 1};
      prefetch_scales(pipeline.following.first);
    }
    const auto first_step = [&](const AdjacentPanels& of) {
      return of.first.some({0, lesser(of.first.blocks.count, pipeline.step / kPanel)});
    };
    const CodedBlocks first = first_step(pipeline.weights);
    if (ahead.blocks.first != first.blocks.first || ahead.blocks.count < first.blocks.count ||
        ahead.direction != term.direction) {
      call.kernels.pack_blocks(first, pipeline.transposed, pipeline.panels[0], call.prefetcher);
    }
    call.kernels.multiply_pipelined(product, pipeline);
    const Index steps = ceil_div(pipeline.weights.first.blocks.count * kPanel, pipeline.step) * pipeline.weights.count;
    ahead = {first_step(pipeline.following).blocks, term.direction, ahead.half ^ (steps & 1)};
  }
};

}  // namespace kt::methods
