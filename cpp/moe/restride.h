#pragma once

#include "base/buffer.h"
#include "kernels/table.h"
#include "moe/routing.h"

namespace kt {

// A stack of matrices, one for each expert, as kernels want it: with a unit stride in the last dimension.
//
// That is the caller's own tensor where possible. PEFT's B has the expert as its fastest index, and gathering it expert
// by expert would take most of a step; such a tensor gets a copy that is transposed in blocks, once a call.
class Restrided {
 public:
  Restrided(const View& original, DType copy_type);

  const View& view() const { return view_; }

  // Fills the copy, at least for the experts that have rows.
  void gather(Runtime::Lease& lease, const Kernels& kernels, const Routing& routing) const {
    transfer(lease, kernels, &routing);
  }

  // Writes all of the copy back.
  void scatter(Runtime::Lease& lease, const Kernels& kernels) const { transfer(lease, kernels, nullptr); }

 private:
  // With `routing` it gathers; without, it scatters.
  void transfer(Runtime::Lease& lease, const Kernels& kernels, const Routing* routing) const;
  void transfer_elements(const Kernels& kernels, const Routing* routing, Range elements) const;
  void transfer_expert(const Kernels& kernels, bool gathers, Index expert) const;

  View original_;
  View view_;
  Buffer copy_;
};

}  // namespace kt
