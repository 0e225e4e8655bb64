// One step of a product whose kernel asks for its panel in pieces: Method::kFed.
#pragma once

#include "quant/matrix.h"

namespace kt {

// Backward, through a column of BF16 blocks.
void multiply_fed_by_blocks(const Kernels& kernels, const PanelProduct& product, const Blocks& blocks,
                            Prefetcher& prefetcher);

// Through a plain matrix, from the step's first element on.
void multiply_fed_by_rows(const Kernels& kernels, const PanelProduct& product, Rows rows, Direction direction,
                          Prefetcher& prefetcher);

}  // namespace kt
