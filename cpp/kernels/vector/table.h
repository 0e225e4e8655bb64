#pragma once

#include "kernels/table.h"
#include "kernels/vector/activation.h"
#include "kernels/vector/adamw.h"
#include "kernels/vector/decode.h"
#include "kernels/vector/gates.h"
#include "kernels/vector/multiply.h"
#include "kernels/vector/multiply_codes.h"
#include "kernels/vector/multiply_packing.h"
#include "kernels/vector/panel.h"
#include "kernels/vector/quantise.h"
#include "kernels/vector/rows.h"
#include "kernels/vector/scan.h"
#include "kernels/vector/softmax.h"
#include "kernels/vector/thin.h"
#include "kernels/vector/tokens.h"

namespace kt::vector {
namespace {

template <class Tier, int N = Tier::kLanes>
constexpr DenseKernels kDenseTable{
    .mask_scores = mask_scores<N>,
    .mask_scores_by_bits = mask_scores_by_bits<N>,
    .softmax_step = softmax_step<N>,
    .softmax_gradient = softmax_gradient<N>,
    .scale_columns = scale_columns<N>,
    .dot_rows = dot_rows<N>,
    .add_rectified = add_rectified<N>,
    .swiglu = swiglu<N>,
    .mix_rows = mix_rows<N>,
    .gated_mean = gated_mean<N>,
    .pool_rows = pool_rows<N>,
    .normalise = normalise<N>,
    .rotate = rotate<N>,
    .score = score<N>,
    .multiply_thin = multiply_thin<N>,
    .add_thin = add_thin<N>,
    .exponentiate = exponentiate<N>,
    .scan = &kAlgebra<Tier>,
};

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
      .dense = &kDenseTable<Tier>,
      .multiply = multiply<Tier>,
      .passes = passes<Tier>,
      .multiply_codes = multiply_codes<kLanes>,
      .pack_blocks = pack_blocks<kLanes>,
      .transpose_piece = transpose_piece<kLanes>,
      .pack_rows = pack_rows<kLanes>,
      .pack_columns = pack_columns<kLanes>,
      .quantise = quantise<kLanes>,
      .copy = copy<kLanes>,
      .transpose = transpose<kLanes>,
      .drop = drop<kLanes>,
      .sum_rows = sum_rows<kLanes>,
      .activate = activate<kLanes, Operand>,
      .activate_backward = activate_backward<kLanes, Operand>,
      .peak = peak<Tier>,
      .adamw = adamw<kLanes>,
  };
  if constexpr (std::is_same_v<Operand, Bf16>) kernels.multiply_pipelined = multiply_pipelined<Tier>;
  if constexpr (kLanes > 4) kernels.multiply_packing = multiply_packing<Tier>;
  return kernels;
}

}  // namespace
}  // namespace kt::vector
