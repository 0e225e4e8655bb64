#include "kernels/vector/table.h"

#include "kernels/avx512/tier.h"

namespace kt {

// Skylake to Ice Lake: 24 sums, four weights, a broadcast and the widening mask.
constinit const Kernels kAvx512Kernels = vector::make_table<vector::Shape<16, 6, 4>>("avx512");

}  // namespace kt
