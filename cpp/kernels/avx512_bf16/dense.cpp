#include "kernels/vector/dense.h"

#include "kernels/tables.h"

namespace kt {

constinit const DenseKernels kAvx512Bf16DenseKernels = vector::make_dense_table<16>();

}  // namespace kt
