#include "optim/adamw.h"

#include <cmath>

#include "base/error.h"
#include "base/random.h"

namespace kt {
namespace {

AdamWFactors factors_of(const AdamWSettings& settings) {
  require(settings.step >= 1, "AdamW counts its steps from 1, not ", settings.step);
  const auto step = static_cast<double>(settings.step);
  return {.beta1 = static_cast<float>(settings.beta1),
          .beta2 = static_cast<float>(settings.beta2),
          .rest1 = static_cast<float>(1 - settings.beta1),
          .rest2 = static_cast<float>(1 - settings.beta2),
          .decay = static_cast<float>(1 - settings.learning_rate * settings.weight_decay),
          .rate = static_cast<float>(settings.learning_rate / (1 - std::pow(settings.beta1, step))),
          .root_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(settings.beta2, step))),
          .epsilon = static_cast<float>(settings.epsilon),
          .key = random_at(mix(settings.seed), settings.step)};
}

}  // namespace

AdamWStep::AdamWStep(const Kernels& kernels, const View& weights, const Moments& moments, const AdamWSettings& settings)
    : kernel_(kernels.adamw), weights_(weights), moments_(moments), factors_(factors_of(settings)) {
  const Index rows = weights.shape[0];
  require_float("the weights", weights);
  require_dense("the weights", weights, weights.type, {rows, columns()});
  require_dense("the moments", moments.codes, DType::kU8, {rows, 2 * columns()});
  require_dense("the moments' exponents", moments.exponents, DType::kU8, {rows, 2 * blocks_in_row()});
}

void AdamWStep::run(Runtime& runtime, const View& gradients) const {
  constexpr Index kBlocksPerTask = 1024;
  require_dense("the gradients", gradients, weights_.type, {weights_.shape[0], columns()});
  Runtime::Lease lease(runtime);
  const Index in_row = blocks_in_row();
  lease.for_each("adamw", even_tasks(weights_.shape[0] * in_row, kBlocksPerTask), [&](const Task& task) {
    for (Index row = task.rows.begin / in_row; row * in_row < task.rows.end; ++row) {
      const Range blocks{std::max<Index>(task.rows.begin - row * in_row, 0),
                         lesser(task.rows.end - row * in_row, in_row)};
      run_blocks(row, blocks, static_cast<const std::byte*>(gradients.data) + row * row_bytes());
    }
  });
}

bool AdamWStep::covers(const View& stack) const {
  const Index offset = static_cast<const std::byte*>(stack.data) - static_cast<const std::byte*>(weights_.data);
  if (stack.type != weights_.type || stack.shape[2] != columns() || offset < 0 || offset % row_bytes() != 0)
    return false;
  Index last_row = offset / row_bytes();
  for (const int dim : {0, 1}) {
    if (stack.shape[dim] > 1 && (stack.stride[dim] <= 0 || stack.stride[dim] % columns() != 0)) return false;
    last_row += (stack.shape[dim] - 1) * (stack.stride[dim] / columns());
  }
  return last_row < weights_.shape[0];
}

Index AdamWStep::row_at(const void* weights) const {
  return (static_cast<const std::byte*>(weights) - static_cast<const std::byte*>(weights_.data)) / row_bytes();
}

void AdamWStep::run_row(const void* weights, const void* gradients) const {
  run_blocks(row_at(weights), {0, blocks_in_row()}, gradients);
}

const std::byte* AdamWStep::codes_of(const void* weights) const {
  return moments_.codes.rows().row<std::byte>(row_at(weights));
}

void AdamWStep::run_blocks(Index row, Range blocks, const void* row_gradients) const {
  const Index column = blocks.begin * kMomentBlock;
  const Index element = row * columns() + column;
  const Index block = row * blocks_in_row() + blocks.begin;
  const Index size = size_of(weights_.type);
  kernel_(factors_, {.weights = static_cast<std::byte*>(weights_.data) + element * size,
                     .gradients = static_cast<const std::byte*>(row_gradients) + column * size,
                     .type = weights_.type,
                     .codes = static_cast<std::uint16_t*>(moments_.codes.data) + element,
                     .exponents = static_cast<std::uint8_t*>(moments_.exponents.data) + 2 * block,
                     .count = lesser(blocks.end * kMomentBlock, columns()) - column,
                     .first_block = block});
}

}  // namespace kt
