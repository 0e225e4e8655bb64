#pragma once

#include <array>

#include "moe/layer.h"
#include "moe/restride.h"

namespace kt {

struct Adapter {
  View a_stack;
  View b_stack;
  Index rank = 0;   // zero if the projection has no adapter
  float scale = 0;  // includes dropout's 1 / (1 - p)
  bool owns_a = false;
  // Where its rank-wide values lie in a row of FP32 products, and in a row of scaled operands.
  Index product_column = 0;
  Index operand_column = 0;

  explicit operator bool() const { return rank > 0; }

  Matrix a(Index expert) const { return Matrix::plain(a_stack.matrix(expert), rank, a_stack.shape[2]); }
  Matrix b(Index expert) const { return Matrix::plain(b_stack.matrix(expert), b_stack.shape[1], rank); }
};

// One call's adapters, ready for the kernels.
class Adapters {
 public:
  // Without `needs_inward`, the gate and up adapters keep their columns but must not be read.
  Adapters(Runtime::Lease& lease, const Kernels& kernels, const Inputs& inputs, const Routing& routing,
           bool needs_inward);

  const Adapter& operator[](Projection projection) const { return adapters_[projection]; }
  Index product_width() const { return product_width_; }
  Index operand_width() const { return operand_width_; }

  // For rows from `first_row` on, of the input of the projection that owns an A. Without dropout it has no keys.
  DropMask mask(Projection projection, Index first_row) const;

 private:
  void draw_keys(Runtime::Lease& lease, const Inputs& inputs, const Routing& routing);

  std::array<Adapter, 3> adapters_;
  std::vector<Restrided> factors_;
  Index product_width_ = 0;
  Index operand_width_ = 0;
  Index rows_;
  Buffer keys_;  // [projection][row]
  std::uint32_t threshold_ = 0;
};

}  // namespace kt
