#include "kernels/vector/table.h"

#include "kernels/avx2/tier.h"

namespace kt {

// Twelve sums, two weights, a broadcast and the widening mask fill the sixteen registers.
constinit const Kernels kAvx2Kernels = vector::make_table<vector::Shape<8, 6, 2>>("avx2");

}  // namespace kt
