// The layers around the experts. Each call uses the tier that is active then.
#include "base/error.h"
#include "bindings.h"
#include "dense/attention.h"
#include "dense/linear.h"
#include "dense/tokens.h"
#include "dlpack.h"
#include "kernels/tiers.h"
#include "weights/store.h"

namespace kt::python {
namespace {

namespace py = pybind11;

// A call's tensors, in the order in which its function unpacks them.
template <std::size_t N>
using Capsules = std::array<py::object, N>;

template <std::size_t N>
std::array<View, N> views_of(const Capsules<N>& capsules) {
  return std::apply([](const auto&... capsule) { return std::array{view_of(capsule)...}; }, capsules);
}

std::shared_ptr<Runtime> get_runtime(int threads, int pools) {
  std::shared_ptr<Runtime> runtime;
  without_gil([&] { runtime = Runtime::get({threads, pools, {}}); });
  return runtime;
}

// The plain weights, bias, A and B; then the store that takes the place of plain weights, the scale, the dropout, its
// seed, and whether to multiply in 8 bits.
using LinearArguments = std::tuple<Capsules<4>, const WeightStore*, float, float, std::uint64_t, bool>;

// Runs `call(tier, linear)` without the GIL.
template <class Call>
void with_linear(const LinearArguments& arguments, const Call& call) {
  const auto views = views_of(std::get<0>(arguments));
  without_gil([&] {
    const auto& [tensors, store, scale, dropout, seed, int8] = arguments;
    require(store == nullptr || store->layout().spec().dense, "these packed weights are not a linear layer's");
    const auto lock = store != nullptr ? store->lock_complete() : std::shared_lock<std::shared_mutex>();
    const Matrix weights = store != nullptr ? store->matrix(0, 0, 0) : plain_weights(views[0]);
    call(active_tier(int8), Linear{weights, views[1], views[2], views[3], scale, dropout, seed});
  });
}

void call_linear(Runtime& runtime, const LinearArguments& arguments, const Capsules<3>& x_projected_y) {
  const auto views = views_of(x_projected_y);
  with_linear(arguments, [&](const Kernels& tier, const Linear& linear) {
    linear_forward(runtime, tier, linear, views[0], views[1], views[2]);
  });
}

void call_linear_backward(Runtime& runtime, const LinearArguments& arguments, const Capsules<3>& x_projected_grad_y,
                          const Capsules<4>& grads, bool adds_to_weights) {
  const auto views = views_of(x_projected_grad_y);
  const auto [x, a, b, weights] = views_of(grads);
  const LinearGradients gradients{x, a, b, weights, adds_to_weights};
  with_linear(arguments, [&](const Kernels& tier, const Linear& linear) {
    linear_backward(runtime, tier, linear, views[0], views[1], views[2], gradients);
  });
}

Attention attention_of(const Capsules<6>& inputs, float scale) {
  const auto [queries, keys, values, spans, present, sinks] = views_of(inputs);
  return {queries, keys, values, spans, present, sinks, scale};
}

void call_attention(Runtime& runtime, const Capsules<6>& inputs, float scale, const Capsules<2>& output_log_sums) {
  const Attention attention = attention_of(inputs, scale);
  const auto views = views_of(output_log_sums);
  without_gil([&] { attention_forward(runtime, active_tier(), attention, views[0], views[1]); });
}

void call_attention_backward(Runtime& runtime, const Capsules<6>& inputs, float scale,
                             const Capsules<3>& output_log_sums_grad, const Capsules<4>& grads) {
  const Attention attention = attention_of(inputs, scale);
  const auto views = views_of(output_log_sums_grad);
  const auto [queries, keys, values, deltas] = views_of(grads);
  const AttentionGradients gradients{queries, keys, values, deltas};
  without_gil([&] { attention_backward(runtime, active_tier(), attention, views[0], views[1], views[2], gradients); });
}

void call_rms_norm(Runtime& runtime, const py::object& weights, float offset, float epsilon,
                   const Capsules<3>& x_grad_y_result) {
  const RmsNorm norm{view_of(weights), offset, epsilon};
  const auto views = views_of(x_grad_y_result);
  without_gil([&] { rms_norm(runtime, active_tier(), norm, views[0], views[1], views[2]); });
}

void call_rotate(Runtime& runtime, const Capsules<4>& cosines_sines_from_to, bool interleaved, bool inverse) {
  const auto views = views_of(cosines_sines_from_to);
  without_gil([&] { rotate(runtime, active_tier(), {views[0], views[1], interleaved, inverse}, views[2], views[3]); });
}

void call_score_tokens(Runtime& runtime, const Capsules<3>& logits_labels_weights, float scale, float cap,
                       const Capsules<4>& results) {
  const auto views = views_of(logits_labels_weights);
  const auto [log_probabilities, entropies, mean_logits, best] = views_of(results);
  const Scores scores{log_probabilities, entropies, mean_logits, best};
  without_gil([&] { score_tokens(runtime, active_tier(), views[0], views[1], scale, cap, views[2], scores); });
}

}  // namespace

void bind_dense(py::module_& module) {
  module.attr("MAX_HEAD_WIDTH") = kMaxHeadWidth;
  py::class_<Runtime, std::shared_ptr<Runtime>>(module, "Runtime").def(py::init(&get_runtime));
  module.def("linear", call_linear);
  module.def("linear_backward", call_linear_backward);
  module.def("attention", call_attention);
  module.def("attention_backward", call_attention_backward);
  module.def("rms_norm", call_rms_norm);
  module.def("rotate", call_rotate);
  module.def("score_tokens", call_score_tokens);
}

}  // namespace kt::python
