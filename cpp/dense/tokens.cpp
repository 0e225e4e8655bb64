#include "dense/tokens.h"

#include <algorithm>
#include <cstring>

#include "dense/tensors.h"
#include "kernels/dense.h"

namespace kt {
namespace {

constexpr Index kMaxRotatedPairs = 1024;

void require_like(std::string_view name, const View& view, const View& model) {
  require_float_rows(name, view, {model.shape[0], model.shape[1], model.shape[2]});
  require(view.type == model.type, name, " must have the input's dtype");
}

}  // namespace

Queues token_tasks(Index tokens, Index values_per_token) {
  constexpr Index kValuesPerTask = 32768;
  return even_tasks(tokens, ceil_div(kValuesPerTask, std::max<Index>(values_per_token, 1)));
}

void rms_norm(Runtime& runtime, const Kernels& kernels, const RmsNorm& norm, const View& x, const View& grad_y,
              const View& result) {
  const Index heads = x.shape[1];
  const Index width = x.shape[2];
  require_like("x", x, x);
  require_like("the result", result, x);
  if (grad_y) require_like("grad_y", grad_y, x);
  const Index sets = norm.weights.shape[0] == heads * width ? heads : 1;
  std::vector<float> weights = widened(kernels, "weights", norm.weights, sets * width, sets * width);
  for (float& weight : weights) weight += norm.offset;
  const auto normalise = [&](const Task& task) {
    for (Index token = task.rows.begin; token < task.rows.end; ++token) {
      for (Index set = 0; set < sets; ++set) {
        kernels.dense->normalise({x.matrix(token).from(set), &weights[set * width], norm.epsilon, heads / sets, width,
                                  result.matrix(token).from(set), grad_y ? grad_y.matrix(token).from(set) : Rows()});
      }
    }
  };
  Runtime::Lease(runtime).for_each("norm", token_tasks(x.shape[0], heads * width), normalise,
                                   bytes_per_row((grad_y ? 3 : 2) * heads * width * size_of(x.type)));
}

void swiglu(Runtime& runtime, const Kernels& kernels, const View& gate, const View& up, float limit, const View& hidden,
            const View& grad_gate, const View& grad_up) {
  const Index tokens = gate.shape[0];
  const Index width = gate.shape[1];
  require(limit > 0, "the activation's limit must be positive");
  require_bf16_rows("gate", gate, {tokens, width});
  require_bf16_rows("up", up, {tokens, width});
  require_bf16_rows("hidden", hidden, {tokens, width});
  if (grad_gate) {
    require_bf16_rows("the gradient of gate", grad_gate, {tokens, width});
    require_bf16_rows("the gradient of up", grad_up, {tokens, width});
  }
  const auto activate = [&](const Task& task) {
    for (Index token = task.rows.begin; token < task.rows.end; ++token) {
      const auto row = [token](const View& view) { return view ? view.rows().row<Bf16>(token) : nullptr; };
      kernels.dense->swiglu({row(gate), row(up), limit, width, row(hidden), row(grad_gate), row(grad_up)});
    }
  };
  Runtime::Lease(runtime).for_each("activation", token_tasks(tokens, width), activate,
                                   bytes_per_row((grad_gate ? 5 : 3) * width * size_of(DType::kBf16)));
}

void rotate(Runtime& runtime, const Kernels& kernels, const Rotation& rotation, const View& from, const View& to) {
  const Index heads = from.shape[1];
  const Index width = from.shape[2];
  const Index positions = rotation.cosines.shape[0];
  const Index pairs = rotation.cosines.shape[1];
  require_like("x", from, from);
  require_like("the result", to, from);
  require(positions > 0 && from.shape[0] % positions == 0, "the tokens must be a multiple of the positions");
  require(pairs <= lesser(width / 2, kMaxRotatedPairs), "cannot rotate ", pairs, " pairs of ", width, " columns");
  const Rows cosines = float_rows("cosines", rotation.cosines, positions, pairs);
  const Rows sines = float_rows("sines", rotation.sines, positions, pairs);
  const Index first = rotation.trailing ? width - 2 * pairs : 0;
  const auto rotate_tokens = [&](Worker& worker) {
    const Rows angles{worker.scratch, DType::kF32, kMaxRotatedPairs};
    while (const Task* task = worker.tasks.take()) {
      for (Index token = task->rows.begin; token < task->rows.end; ++token) {
        kernels.copy(cosines.from(token % positions), angles, 1, pairs, pairs, 1);
        kernels.copy(sines.from(token % positions), angles.from(1), 1, pairs, pairs, rotation.inverse ? -1 : 1);
        for (Index head = 0; first > 0 && head < heads; ++head)
          std::memcpy(to.matrix(token).from(head).data, from.matrix(token).from(head).data, first * size_of(to.type));
        kernels.dense->rotate({from.matrix(token).from(0, first), to.matrix(token).from(0, first), angles.row<float>(0),
                               angles.row<float>(1), heads, pairs, width - first,
                               rotation.interleaved && (rotation.trailing || !rotation.inverse),
                               rotation.interleaved && (rotation.trailing || rotation.inverse)});
      }
    }
  };
  Runtime::Lease(runtime).run("rotary", token_tasks(from.shape[0], heads * width), rotate_tokens,
                              bytes_per_row(2 * heads * width * size_of(from.type)));
}

void score_tokens(Runtime& runtime, const Kernels& kernels, const View& logits, const View& labels, float scale,
                  float cap, const View& weights, const Scores& scores) {
  const Index tokens = logits.shape[0];
  const Index vocabulary = logits.shape[1];
  const Rows rows = float_rows("logits", logits, tokens, vocabulary);
  require(scale > 0 && cap >= 0, "the logits' scale must be positive, and their cap not negative");
  require_dense("labels", labels, DType::kI64, {tokens});
  require_dense("log_probabilities", scores.log_probabilities, DType::kF32, {tokens});
  require_dense("entropies", scores.entropies, DType::kF32, {tokens});
  require_dense("mean_logits", scores.mean_logits, DType::kF32, {tokens});
  require_dense("best", scores.best, DType::kI64, {tokens});
  if (weights) require_dense("weights", weights, DType::kF32, {tokens});
  const std::span all_labels(static_cast<const Index*>(labels.data), tokens);
  for (const Index label : all_labels)
    require(label >= 0 && label < vocabulary, "label ", label, " is outside the vocabulary of ", vocabulary);

  const auto score_rows = [&](const Task& task) {
    for (Index token = task.rows.begin; token < task.rows.end; ++token) {
      const float weight = weights ? static_cast<const float*>(weights.data)[token] : 0;
      const Score score = kernels.dense->score(
          {rows.from(token), vocabulary, all_labels[token], scale, cap, static_cast<bool>(weights), weight});
      static_cast<float*>(scores.log_probabilities.data)[token] = score.log_probability;
      static_cast<float*>(scores.entropies.data)[token] = score.entropy;
      static_cast<float*>(scores.mean_logits.data)[token] = score.mean_logit;
      static_cast<Index*>(scores.best.data)[token] = score.best;
    }
  };
  Runtime::Lease(runtime).for_each("loss", token_tasks(tokens, vocabulary), score_rows,
                                   bytes_per_row((weights ? 2 : 1) * vocabulary * size_of(logits.type)));
}

}  // namespace kt
