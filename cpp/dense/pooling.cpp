#include "dense/pooling.h"

#include <algorithm>

#include "dense/tensors.h"
#include "dense/tokens.h"
#include "kernels/dense.h"

namespace kt {

void pool_groups(Runtime& runtime, const Kernels& kernels, const TokenGroups& groups, const View& keys,
                 const View& grad_values, const View& grad_gates) {
  const Index length = keys.shape[1];
  const Index count = keys.shape[0] * length;
  const Index columns = keys.shape[2];
  const Index size = groups.values.shape[1];
  const Index width = groups.values.shape[2];
  require(size > 0 && (width == columns || width == 2 * columns),
          "a group needs tokens, whose values are as wide as a key or twice as wide");
  require_bf16_rows("keys", keys, {keys.shape[0], length, columns});
  require_bf16_rows("values", groups.values, {count, size, width});
  require_bf16_rows("gates", groups.gates, {count, size, width});
  require_dense("bias", groups.bias, DType::kF32, {size, width});
  if (grad_values) {
    require_bf16_rows("the values' gradient", grad_values, {count, size, width});
    require_bf16_rows("the gates' gradient", grad_gates, {count, size, width});
  }

  const Index shared = width - columns;  // the columns that go into the next key
  const auto part = [&](Index group, Index column) -> PooledRows {
    const auto rows = [&](const View& view) { return view ? view.matrix(group).from(0, column) : Rows(); };
    return {rows(groups.values), rows(groups.gates), groups.bias.rows().from(0, column), rows(grad_values),
            rows(grad_gates)};
  };
  Runtime::Lease(runtime).for_each("pooling", token_tasks(count, size * width), [&](const Task& task) {
    for (Index group = task.rows.begin; group < task.rows.end; ++group) {
      const Index place = group % length;
      const bool overlaps = shared > 0 && place > 0;
      kernels.dense->pool_rows({{part(group, shared), overlaps ? part(group - 1, 0) : PooledRows()},
                                overlaps ? 2 : 1,
                                size,
                                columns,
                                keys.matrix(group / length).row<Bf16>(place)});
      for (Index token = 0; grad_values && place + 1 == length && token < size; ++token) {
        for (const View* grad : {&grad_values, &grad_gates})
          std::fill_n(grad->matrix(group).row<Bf16>(token), shared, Bf16{});
      }
    }
  });
}

}  // namespace kt
