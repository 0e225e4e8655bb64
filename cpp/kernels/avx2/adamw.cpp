#include "kernels/vector/adamw.h"

namespace kt {

void avx2_adamw(const AdamWFactors& factors, const AdamWRun& run) { vector::adamw<8>(factors, run); }

}  // namespace kt
