#pragma once

#include "kernels/table.h"
#include "kernels/vector/activation.h"
#include "kernels/vector/multiply.h"
#include "kernels/vector/pack.h"
#include "kernels/vector/rows.h"

namespace kt::vector {
namespace {

// A panel in scratch is kept small: with few rows it then stays in L1 between its writing and its use, and with many
// its source blocks, which lie a power of two apart, do not overflow their L2 sets.
template <class Tier>
Index depth_step(Index rows, bool in_scratch) {
  if (!in_scratch) return kMaxDepthStep;
  return rows <= 8 * Tier::kRows ? 2 * kPanel : 4 * kPanel;
}

// The table of a tier that has only vectors. See multiply.h for what `Tier` holds.
template <class Tier>
constexpr Kernels make_table(const char* name) {
  constexpr int kLanes = Tier::kLanes;
  using Operand = typename Tier::Operand;
  return {
      .name = name,
      .operand = std::is_same_v<Operand, Bf16> ? DType::kBf16 : DType::kF32,
      .depth_multiple = 2,
      .multiply = multiply<Tier>,
      .passes = passes<Tier>,
      .depth_step = depth_step<Tier>,
      .turn = turn<kLanes>,
      .pack_rows = pack_rows<kLanes>,
      .pack_columns = pack_columns<kLanes>,
      .copy = copy<kLanes>,
      .transpose = transpose<kLanes>,
      .drop = drop<kLanes>,
      .sum_rows = sum_rows<kLanes>,
      .activate = activate<kLanes, Operand>,
      .activate_backward = activate_backward<kLanes, Operand>,
      .peak = peak<Tier>,
  };
}

}  // namespace
}  // namespace kt::vector
