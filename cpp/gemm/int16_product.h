#pragma once

#include "gemm/product.h"

namespace kt {

// `product`, of at most kRowBlock rows, in integers from `codes`, which stand for its A. Where they are not precise
// enough, it takes A itself, in floating point. Returns the rows that it did this for.
Index multiply_in_int16(const Kernels& kernels, const PanelProduct& product, const Int16Row* codes,
                        Prefetcher& prefetcher);

}  // namespace kt
