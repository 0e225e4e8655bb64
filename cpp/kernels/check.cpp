#include "kernels/check.h"

#include "kernels/check_trial.h"
#include "kernels/portable/tier.h"
#include "kernels/scope.h"

namespace kt {

const char* first_faulty_kernel(const Kernels& kernels) {
  const KernelScope scope(kernels);
  for (const auto trials : {check::row_trials(), check::product_trials()}) {
    for (const check::Trial& trial : trials) {
      check::Bench tier(kernels);
      check::Bench portable(kPortableKernels);
      trial.run(tier);
      trial.run(portable);
      if (!tier.agrees_with(portable, trial.tolerance)) return trial.kernel;
    }
  }
  return nullptr;
}

}  // namespace kt
