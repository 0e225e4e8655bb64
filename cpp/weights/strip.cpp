#include "weights/strip.h"

#include <algorithm>
#include <optional>

#include "base/pages.h"
#include "kernels/panel_of.h"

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

PanelSource source_of(const Strip& strip) {
  if (strip.weights.code != Code::kBf16) return PanelSource::kDecoded;
  return strip.direction == Direction::kBackward ? PanelSource::kTurned : PanelSource::kInPlace;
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

Strip Strip::part(Index index, Index parts) const {
  const Range blocks = Range{0, weights.blocks.count}.part(index, parts);
  return {weights.some(blocks), direction, first_depth + blocks.begin * kPanel};
}

Index depth_parts(const Kernels& kernels, Index rows, Index depth) {
  constexpr Index kFittingBytes = Index{1} << 20;
  constexpr Index kPartBytes = Index{384} << 10;
  const Index bytes = rows * depth * size_of(kernels.operand);
  return bytes <= kFittingBytes ? 1 : ceil_div(bytes, kPartBytes);
}

// A strip's product, cut along the depth. The steps after its last are those of the following strip.
class StripStream::Steps {
 public:
  Steps(const Strip& strip, const StripProduct& product, Index most_depth, const std::function<Strip()>& following)
      : strip_(strip),
        product_(product),
        following_(following),
        count_(ceil_div(strip.weights.blocks.count * kPanel, most_depth)),
        blocks_(ceil_div(strip.weights.blocks.count, count_)) {}

  Index count() const { return count_; }
  Index blocks() const { return blocks_; }
  Index rows() const { return product_.rows; }
  PanelSource source() const { return source_of(strip_); }
  bool turned() const { return strip_.direction == Direction::kBackward; }

  KT_INLINE CodedBlocks weights(Index step) {
    const CodedBlocks& all = step < count_ ? strip_.weights : next();
    const Index first = lesser((step < count_ ? step : step - count_) * blocks_, all.blocks.count);
    return all.some({first, lesser(first + blocks_, all.blocks.count)});
  }

  KT_INLINE Gemm gemm(Index step, const Bf16* panel) const {
    const Index first = step * blocks_;
    return {.a = product_.a.from(0, strip_.first_depth + first * kPanel),
            .panel = panel,
            .c = product_.c,
            .rows = product_.rows,
            .depth = lesser(blocks_, strip_.weights.blocks.count - first) * kPanel,
            .width = kPanel,
            .accumulate = product_.accumulate || step > 0,
            .strip_depth = strip_.weights.blocks.count * kPanel};
  }

 private:
  KT_INLINE const CodedBlocks& next() { return next_ ? *next_ : next_.emplace(following_().weights); }

  const Strip& strip_;
  const StripProduct& product_;
  const std::function<Strip()>& following_;
  std::optional<CodedBlocks> next_;
  Index count_;
  Index blocks_;  // in each step but the last
};

// Each step makes its own panel, if it needs one, and then multiplies by it.
void StripStream::multiply_plainly(Steps steps, Method method) {
  turned_ = {};
  const bool extra_pass = steps.source() != PanelSource::kInPlace;
  const Index passes = method == Method::kInRegisters ? 1 : kernels_.passes(steps.rows()) + (extra_pass ? 1 : 0);
  for (Index step = 0; step < steps.count(); ++step) {
    const CodedBlocks weights = steps.weights(step);
    CodedBlocks next = steps.weights(step + 1);
    prefetch_scales(next);
    if (passes == 1 && !extra_pass) next.blocks = just_ahead_of(weights.blocks);
    Prefetcher prefetcher(next.blocks, passes * weights.blocks.count);
    if (method == Method::kInRegisters) {
      multiply_in_registers(kernels_, weights, steps.gemm(step, nullptr), scratch_[0], prefetcher);
    } else if (method == Method::kWidening) {
      kernels_.multiply_widening(steps.gemm(step, nullptr), weights, steps.turned(), prefetcher);
    } else {
      kernels_.multiply(steps.gemm(step, panel_of(kernels_, weights, steps.turned(), scratch_[0], prefetcher)),
                        prefetcher);
    }
  }
}

// Each step makes the next one's panel, and prefetches for the one after that.
void StripStream::multiply_turning(Steps steps) {
  const Blocks first = steps.weights(0).blocks;
  if (turned_.first != first.first || turned_.count < first.count) {
    Prefetcher nothing;
    kernels_.turn(first, scratch_[half_], nothing);
  }
  const Prefetcher pace(first, kernels_.passes(steps.rows()) * steps.blocks());
  for (Index step = 0; step < steps.count(); ++step, half_ ^= 1) {
    const Turning next{steps.weights(step + 1).blocks, scratch_[half_ ^ 1], steps.weights(step + 2).blocks};
    Prefetcher prefetcher = pace.of(next.later);
    kernels_.multiply_turning(steps.gemm(step, scratch_[half_]), next, prefetcher);
    turned_ = next.blocks;
  }
}

Work StripStream::multiply(const Strip& strip, const StripProduct& product, const std::function<Strip()>& following) {
  const PanelSource source = source_of(strip);
  const auto in_steps = [&](Index most_depth) { return Steps(strip, product, most_depth, following); };
  const bool may_overlap = source == PanelSource::kTurned && kernels_.turning_step != nullptr;
  const Index turning_step = may_overlap ? kernels_.turning_step(product.rows) : 0;
  const bool may_widen = source != PanelSource::kInPlace && kernels_.widening_step != nullptr;
  const Index widening_step = may_widen ? kernels_.widening_step(source) : 0;
  if (source == PanelSource::kDecoded && strip.direction == Direction::kForward && product.expert_rows <= kFewRows) {
    multiply_plainly(in_steps(kMaxDepthStep), Method::kInRegisters);
  } else if (turning_step > 0) {
    multiply_turning(in_steps(turning_step));
  } else if (widening_step > 0) {
    multiply_plainly(in_steps(widening_step), Method::kWidening);
  } else {
    multiply_plainly(in_steps(kernels_.depth_step(product.rows, source)), Method::kByPanel);
  }
  const Blocks& blocks = strip.weights.blocks;
  return {2 * product.rows * blocks.count * kBlockElements, blocks.count * blocks.bytes};
}

}  // namespace kt
