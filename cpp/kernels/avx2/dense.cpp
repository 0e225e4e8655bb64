#include "kernels/vector/dense.h"

#include "kernels/delta.h"
#include "kernels/tables.h"

namespace kt {

constinit const DenseKernels kAvx2DenseKernels = vector::make_dense_table<8>(delta::kAvx2Algebra);

}  // namespace kt
