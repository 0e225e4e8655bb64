#include "kernels/vector/dense.h"

#include "kernels/tables.h"

namespace kt {

constinit const DenseKernels kPortableDenseKernels = vector::make_dense_table<4>();

}  // namespace kt
