#include "dense/coded_weights.h"

#include "dense/tensors.h"
#include "quant/store.h"

namespace kt {

Matrix coded_weights(const Format& format, Index out, Index in, const View& memory) {
  require(out > 0 && in > 0 && format.code != Code::kBf16, "coded weights need a size and a quantised format");
  const Matrix matrix = Matrix::packed(format, out, in);
  require_dense("the codes", memory, DType::kU8, {matrix.bytes()});
  require(reinterpret_cast<std::uintptr_t>(memory.data) % kCacheLine == 0, "the codes must start a cache line");
  return matrix.at(static_cast<std::byte*>(memory.data));
}

void encode_weights(Runtime& runtime, const Kernels& kernels, const Matrix& matrix, const View& source) {
  require_float_rows("the weight", source, {matrix.out(), matrix.in()});
  Runtime::Lease lease(runtime);
  const Quantised quantised = quantise(lease, kernels, "the weight", matrix.format(), source);
  lease.run("pack", even_tasks(matrix.out_blocks().size(), 1), [&](Worker& worker) {
    while (const Task* task = worker.tasks.take())
      store_codes(kernels, matrix, task->rows.begin, quantised.matrix, worker.scratch);
  });
}

void decode_weights(Runtime& runtime, const Kernels& kernels, const Matrix& matrix, const View& target) {
  require_dense("the decoded weight", target, DType::kBf16, {matrix.out(), matrix.in()});
  Runtime::Lease(runtime).for_each("unpack", even_tasks(matrix.out_blocks().size(), 1), [&](const Task& task) {
    load_weights(kernels, matrix, task.rows.begin, target.rows());
  });
}

}  // namespace kt
