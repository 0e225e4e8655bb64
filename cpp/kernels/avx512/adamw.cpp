#include "kernels/vector/adamw.h"

namespace kt {

void avx512_adamw(const AdamWFactors& factors, const AdamWRun& run) { vector::adamw<16>(factors, run); }

}  // namespace kt
