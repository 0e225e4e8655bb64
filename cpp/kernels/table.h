// What a tier provides. Kernels never allocate, schedule or keep state, and an element's value never depends on which
// other rows share its call.
#pragma once

#include <cstdint>

#include "base/view.h"
#include "kernels/format.h"
#include "kernels/prefetcher.h"

namespace kt {

// The right-hand side of every product is a BF16 panel, [depth / 2][width][2]. Weights are cut into square blocks,
// each a panel of full width and as deep; blocks that follow each other in memory form a deeper panel.
inline constexpr Index kPanel = 64;
inline constexpr Index kBlockElements = kPanel * kPanel;
inline constexpr Index kWidthMultiple = 16;
inline constexpr Index kMaxDepthStep = 1024;
// A kernel may read, and ignore, the rows of `Gemm::a` up to the next multiple of this.
inline constexpr Index kRowMultiple = 16;

// c[rows, width] = a[rows, depth] x panel, plus c's old value if `accumulate`.
struct Gemm {
  Rows a;  // of the tier's operand type; with an index only if the tier `takes_index`
  const Bf16* panel;
  Rows c;  // FP32, without an index
  Index rows;
  Index depth;  // a positive multiple of the tier's depth_multiple
  Index width;  // a multiple of kWidthMultiple, at most kPanel
  bool accumulate;
  Index strip_depth = 0;  // how much of a's rows is read before this part is needed again, if known
};

// Weights are multiplied where they lie, or from a panel that has just been written.
enum class PanelSource : std::uint8_t { kInPlace, kTurned, kDecoded };

// BF16 blocks to transpose into `panel`, one after the other.
struct Turning {
  Blocks blocks;
  Bf16* panel;
  Blocks later{};  // those to be turned next, to prefetch
};

// Up to this many rows, codes are better decoded in registers than into a panel.
inline constexpr Index kFewRows = 2;

// c[rows, kPanel] += a[rows, depth] x codes. Sums are scaled, not weights, so these skip the rounding to BF16.
struct CodedProduct {
  Rows a;  // FP32, without an index
  Rows c;  // the same
  Index rows;
};

// The source's depth x width elements go into a panel of padded_depth x padded_width; the rest becomes zero.
struct Packing {
  Rows source;  // BF16 or FP32
  Index depth;
  Index width;
  Bf16* panel;
  Index padded_depth;
  Index padded_width;
};

struct Activation {
  enum class Kind : std::uint8_t {
    kSilu,          // silu(g) * u
    kGeluTanh,      // gelu_tanh(g) * u
    kClampedSilu,   // silu(g) * u, after g = min(g, limit) and u = clamp(u, -up_limit, up_limit)
    kClampedSwish,  // (u + 1) * g * sigmoid(alpha * g), after the same clamps
    kRelu2,         // relu(u)^2, without a gate
    kSoftcapped,    // cap(g, limit) * sigmoid(g) * cap(u, up_limit), with cap(v, c) = c * tanh(v / c)
  };

  Kind kind = Kind::kSilu;
  float limit = __builtin_inff();
  float alpha = 1;
  float up_limit = limit;

  KT_INLINE bool has_gate() const { return kind != Kind::kRelu2; }
  // Of one row of one panel: the gate's pre-activations, if any, then the up projection's.
  KT_INLINE Index saved_width() const { return has_gate() ? 2 * kPanel : kPanel; }
};

// A tile is FP32, [rows][kPanel].
struct ActivationForward {
  const float* gate;  // tile
  const float* up;    // tile
  Index rows;
  Bf16* saved;  // [rows][saved_width], or null
  Rows hidden;  // operand type
};

struct ActivationBackward {
  const Bf16* saved;
  const float* grad_base;    // tile: the hidden rows' gradient through the base weights, before the routing weight
  const float* grad_lora;    // tile: the same through the adapter, or null
  const float* row_weights;  // the routing weights
  Index rows;
  Rows hidden;  // these three are written, in the operand type
  Rows grad_gate;
  Rows grad_up;
  float* dots;  // for each row, hidden . grad_base
};

// Element (row, column) is dropped when a hash of (row_keys[row], first_column + column) is below `threshold`.
struct DropMask {
  const std::uint32_t* row_keys = nullptr;
  Index first_column = 0;
  std::uint32_t threshold = 0;
};

// What a tier changes in a thread, as it was before.
struct alignas(64) ThreadState {
  std::byte bytes[64];
};

struct Kernels {
  const char* name;
  DType operand;  // of Gemm::a
  Index depth_multiple;
  bool takes_index;

  void (*multiply)(const Gemm& gemm, Prefetcher& prefetcher);
  // How many times `multiply` walks a full-width panel, for the prefetcher.
  Index (*passes)(Index rows);
  // The depth that `multiply` is best given at a time: a multiple of kPanel, at most kMaxDepthStep.
  Index (*depth_step)(Index rows, PanelSource source);
  // Transposes each BF16 block into `panel`, one after the other, in one pass.
  void (*turn)(const Blocks& blocks, Bf16* panel, Prefetcher& prefetcher);
  // `multiply` on whole blocks, and `turn` on the units that its products leave idle. Only some tiers gain by that.
  // `turning_step` is the depth to give it at a time, or zero if the rows are too few for it.
  void (*multiply_turning)(const Gemm& gemm, const Turning& next, Prefetcher& prefetcher) = nullptr;
  Index (*turning_step)(Index rows) = nullptr;

  // Decodes each block into `panel`, one after the other, in one pass.
  void (*decode)(const CodedBlocks& coded, Bf16* panel, Prefetcher& prefetcher);
  // The same for each block's transpose.
  void (*decode_turned)(const CodedBlocks& coded, Bf16* panel, Prefetcher& prefetcher);
  // `multiply` with `turn`, `decode` or `decode_turned` in place of `gemm.panel`; that pass writes FP32. Weights that
  // can stay where they lie would not repay it. `widening_step` is the depth to give it at a time, or zero if this CPU
  // would not gain.
  void (*multiply_widening)(const Gemm& gemm, const CodedBlocks& weights, bool turned,
                            Prefetcher& prefetcher) = nullptr;
  Index (*widening_step)(PanelSource source) = nullptr;
  // For a row of blocks and at most kFewRows rows, in one pass.
  void (*multiply_codes)(const CodedBlocks& coded, const CodedProduct& product, Prefetcher& prefetcher);
  // False if a weight is not finite, or reaches kScaleLimit.
  bool (*quantise)(const Quantising& quantising);

  // The source has a row for each step of the depth.
  void (*pack_rows)(const Packing& packing);
  // The source has a row for each column of the panel.
  void (*pack_columns)(const Packing& packing);

  // These take BF16 or FP32 on both sides. `copy` multiplies by `scale`, and zeroes columns up to `padded_columns`.
  void (*copy)(Rows from, Rows to, Index rows, Index columns, Index padded_columns, float scale);
  void (*transpose)(Rows from, Rows to, Index rows, Index columns);
  void (*drop)(Rows values, Index rows, Index columns, const DropMask& mask);
  // One row of `to` becomes the weighted sum of `count` rows, added in order. It may be one of them.
  void (*sum_rows)(const float* const* rows, const float* weights, Index count, Index columns, Rows to);

  void (*activate)(const Activation& activation, const ActivationForward& io);
  void (*activate_backward)(const Activation& activation, const ActivationBackward& io);

  // Multiplies in registers as fast as the tier can, for a few milliseconds, and returns the FLOPs done.
  Index (*peak)();

  // Asks the system to let this process run the tier. Returns the reason for a refusal, or null.
  const char* (*unlock)() = nullptr;
  // These go around a thread's calls of `multiply`: see KernelScope.
  void (*enter)(ThreadState& found) = nullptr;
  void (*leave)(const ThreadState& found) = nullptr;
};

}  // namespace kt
