#include "kernels/vector/adamw.h"

namespace kt {

void portable_adamw(const AdamWFactors& factors, const AdamWRun& run) { vector::adamw<4>(factors, run); }

}  // namespace kt
