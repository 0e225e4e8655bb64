#include "kernels/vector/dense.h"

#include "kernels/delta.h"
#include "kernels/tables.h"

namespace kt {

constinit const DenseKernels kPortableDenseKernels = vector::make_dense_table<4>(delta::kPortableAlgebra);

}  // namespace kt
