#include "weights/strip.h"

namespace kt {
namespace {

Blocks some_of(const Blocks& blocks, Range range) {
  return {blocks.first + range.begin * blocks.stride, blocks.stride, blocks.bytes, range.size()};
}

}  // namespace

Work multiply_strip(const Kernels& kernels, const Strip& strip, const StripProduct& product, Bf16* scratch,
                    const std::function<Strip()>& following) {
  const bool turned = strip.direction == Direction::kBackward;
  const Index passes = kernels.passes(product.rows) + (turned ? 1 : 0);
  const Range all{0, strip.blocks.count};
  const Index steps = ceil_div(all.size() * kPanel, kernels.depth_step(product.rows, turned));
  for (Index step = 0; step < steps; ++step) {
    const Range range = all.part(step, steps);
    const Blocks blocks = some_of(strip.blocks, range);
    Blocks next = step + 1 < steps ? some_of(strip.blocks, all.part(step + 1, steps)) : following().blocks;
    next.count = lesser(next.count, blocks.count);
    Prefetcher prefetcher(next, passes * blocks.count);
    if (turned) kernels.turn(blocks, scratch, prefetcher);
    kernels.multiply({.a = product.a.from(0, strip.first_depth + range.begin * kPanel),
                      .panel = turned ? scratch : reinterpret_cast<const Bf16*>(blocks.first),
                      .c = product.c,
                      .rows = product.rows,
                      .depth = blocks.count * kPanel,
                      .width = kPanel,
                      .accumulate = product.accumulate || step > 0},
                     prefetcher);
  }
  return {2 * product.rows * all.size() * kBlockElements, all.size() * strip.blocks.bytes};
}

}  // namespace kt
