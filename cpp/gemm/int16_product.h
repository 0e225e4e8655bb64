#pragma once

#include "gemm/product.h"

namespace kt {

// `product`, of at most kRowBlock rows, in integers from `codes`, which stand for its A. Where they are not precise
// enough, it takes A itself, in floating point. Returns the rows that it did this for.
Index multiply_in_int16(const Kernels& kernels, const PanelProduct& product, const Int16Row* codes,
                        Prefetcher& prefetcher);

// The same for a format that `feeds_int16`. The weights are decoded into `scratch` only if they are needed as a panel.
Index multiply_codes_in_int16(const Kernels& kernels, PanelProduct& product, const Int16Row* codes,
                              const CodedBlocks& weights, bool transposed, Bf16* scratch, Prefetcher& prefetcher);

}  // namespace kt
