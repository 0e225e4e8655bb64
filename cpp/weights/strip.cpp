#include "weights/strip.h"

#include <algorithm>

#include "base/pages.h"

namespace kt {
namespace {

void prefetch_bytes(const std::byte* first, const std::byte* end) {
  for (; first < end; first += kCacheLine) prefetch_to_l2(first);
  prefetch_to_l2(end - 1);
}

// Scales are at most an eighth of the codes, so they are fetched at once.
void prefetch_scales(const CodedBlocks& coded) {
  const Records& records = coded.records;
  const Index count = coded.blocks.count;
  if (coded.code == Code::kBf16 || count == 0) return;
  const bool along_row = records.column_step > 0;
  const std::byte* const first = records.at(0);
  const std::byte* const end = records.at((along_row ? count : 1) * kPanel - 1) + records.bytes;
  for (Index row = 0; row < (along_row ? 1 : count); ++row) {
    prefetch_bytes(first + row * records.byte_step, end + row * records.byte_step);
  }
}

// A single walk does best with one stream of addresses, fetched a little ahead of itself.
Blocks just_ahead_of(Blocks blocks) {
  constexpr Index kDistance = 4096;
  blocks.first += kDistance;
  return blocks;
}

// The blocks as a BF16 panel: where they lie, or in `scratch`.
const Bf16* panel_of(const Kernels& kernels, const CodedBlocks& weights, bool turned, Bf16* scratch,
                     Prefetcher& prefetcher) {
  if (weights.code == Code::kBf16) {
    if (!turned) return reinterpret_cast<const Bf16*>(weights.blocks.first);
    kernels.turn(weights.blocks, scratch, prefetcher);
  } else {
    (turned ? kernels.decode_turned : kernels.decode)(weights, scratch, prefetcher);
  }
  return scratch;
}

void multiply_in_registers(const Kernels& kernels, const CodedBlocks& weights, const Gemm& gemm, Bf16* scratch,
                           Prefetcher& prefetcher) {
  Rows a = gemm.a;
  if (a.type != DType::kF32) {
    a = {scratch, DType::kF32, gemm.depth};
    kernels.copy(gemm.a, a, gemm.rows, gemm.depth, gemm.depth, 1);
  }
  for (Index row = 0; !gemm.accumulate && row < gemm.rows; ++row) std::fill_n(gemm.c.row<float>(row), kPanel, 0.0F);
  kernels.multiply_codes(weights, {a, gemm.c, gemm.rows}, prefetcher);
}

}  // namespace

Work multiply_strip(const Kernels& kernels, const Strip& strip, const StripProduct& product, Bf16* scratch,
                    const std::function<Strip()>& following) {
  const bool turned = strip.direction == Direction::kBackward;
  const bool coded = strip.weights.code != Code::kBf16;
  const bool in_registers = coded && !turned && product.expert_rows <= kFewRows;
  const Index passes = in_registers ? 1 : kernels.passes(product.rows) + (turned || coded ? 1 : 0);
  const Range all{0, strip.weights.blocks.count};
  const Index depth_step = in_registers ? kMaxDepthStep : kernels.depth_step(product.rows, turned || coded);
  const Index steps = ceil_div(all.size() * kPanel, depth_step);
  for (Index step = 0; step < steps; ++step) {
    const Range range = all.part(step, steps);
    const CodedBlocks weights = strip.weights.some(range);
    CodedBlocks next = step + 1 < steps ? strip.weights.some(all.part(step + 1, steps)) : following().weights;
    next.blocks.count = lesser(next.blocks.count, range.size());
    prefetch_scales(next);
    if (passes == 1 && !coded) next.blocks = just_ahead_of(weights.blocks);
    Prefetcher prefetcher(next.blocks, passes * range.size());
    const Gemm gemm{.a = product.a.from(0, strip.first_depth + range.begin * kPanel),
                    .panel = in_registers ? nullptr : panel_of(kernels, weights, turned, scratch, prefetcher),
                    .c = product.c,
                    .rows = product.rows,
                    .depth = range.size() * kPanel,
                    .width = kPanel,
                    .accumulate = product.accumulate || step > 0};
    if (in_registers) {
      multiply_in_registers(kernels, weights, gemm, scratch, prefetcher);
    } else {
      kernels.multiply(gemm, prefetcher);
    }
  }
  return {2 * product.rows * all.size() * kBlockElements, all.size() * strip.weights.blocks.bytes};
}

}  // namespace kt
