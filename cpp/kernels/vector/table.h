#pragma once

#include "kernels/table.h"
#include "kernels/vector/activation.h"
#include "kernels/vector/decode.h"
#include "kernels/vector/multiply.h"
#include "kernels/vector/multiply_codes.h"
#include "kernels/vector/multiply_turning.h"
#include "kernels/vector/multiply_widening.h"
#include "kernels/vector/pack.h"
#include "kernels/vector/quantise.h"
#include "kernels/vector/rows.h"

namespace kt::vector {
namespace {

// Deep steps start and end a tile less often. With few rows, writing a panel to scratch is much of the work, and it
// matters more that the panel stays in L1, unless narrow vectors decode it too slowly for that to show. So it does for
// a few tiles, which may walk the panel several times.
template <class Tier>
Index depth_step(Index rows, PanelSource source) {
  if (source == PanelSource::kInPlace) return rows <= 3 * Tier::kRows ? 2 * kPanel : kMaxDepthStep;
  if (rows > 8 * Tier::kRows || (source == PanelSource::kDecoded && Tier::kLanes < 16)) return kMaxDepthStep;
  return rows > 4 * Tier::kRows ? 8 * kPanel : 2 * kPanel;
}

// The table of a tier that has only vectors. See multiply.h for what `Tier` holds.
template <class Tier>
constexpr Kernels make_table(const char* name) {
  constexpr int kLanes = Tier::kLanes;
  using Operand = typename Tier::Operand;
  Kernels kernels{
      .name = name,
      .operand = std::is_same_v<Operand, Bf16> ? DType::kBf16 : DType::kF32,
      .depth_multiple = 2,
      .takes_index = true,
      .multiply = multiply<Tier>,
      .passes = passes<Tier>,
      .depth_step = depth_step<Tier>,
      .turn = turn<kLanes>,
      .decode = decode<kLanes>,
      .decode_turned = decode_turned<kLanes>,
      .multiply_codes = multiply_codes<kLanes>,
      .quantise = quantise<kLanes>,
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
  if constexpr (std::is_same_v<Operand, Bf16>) {
    kernels.multiply_turning = multiply_turning<Tier>;
    kernels.turning_step = turning_step<Tier>;
  } else if constexpr (requires { Tier::widens_ahead(); }) {
    kernels.multiply_widening = multiply_widening<Tier>;
    kernels.widening_step = widening_step<Tier>;
  }
  return kernels;
}

}  // namespace
}  // namespace kt::vector
