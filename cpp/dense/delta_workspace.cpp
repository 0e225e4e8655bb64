#include "dense/delta_workspace.h"

#include <algorithm>

#include "kernels/dense.h"

namespace kt::delta {

Toolkit::Toolkit(const Kernels& tier) : Algebra(*tier.dense->delta), tier_(tier) {}

void Toolkit::read_or_clear(Rows from, const Block& to) const {
  if (from.data != nullptr) return read(from, to);
  for (Index row = 0; row < to.rows; ++row) std::fill_n(to.row(row), to.columns, 0.0F);
}

Block Toolkit::transpose(const Block& from, const Block& to) const {
  tier_.transpose(from.as_rows(), to.as_rows(), from.rows, from.columns);
  return to.corner(from.columns, from.rows);
}

}  // namespace kt::delta
