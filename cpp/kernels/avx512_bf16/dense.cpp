#include "kernels/vector/dense.h"

#include "kernels/delta.h"
#include "kernels/tables.h"

namespace kt {

constinit const DenseKernels kAvx512Bf16DenseKernels = vector::make_dense_table<16>(delta::kAvx512Algebra);

}  // namespace kt
