// The layers around the experts. Each call uses the tier that is active then.
#include "bindings.h"
#include "dense/attention.h"
#include "dense/coded_weights.h"
#include "dense/linear.h"
#include "dense/tokens.h"
#include "dlpack.h"
#include "kernels/tiers.h"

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

// A format, and the rows and columns of a matrix in it.
using Coding = std::tuple<Format, Index, Index>;

Matrix coded_weights_of(const View& memory, const Coding& coding) {
  const auto& [format, out, in] = coding;
  return coded_weights(format, out, in, memory);
}

template <auto Convert>
void convert_weights(Runtime& runtime, const py::object& memory, const Coding& coding, const py::object& plain) {
  const Matrix matrix = coded_weights_of(view_of(memory), coding);
  const View view = view_of(plain);
  without_gil([&] { Convert(runtime, active_tier(), matrix, view); });
}

// The weights, bias, A and B; then the weights' coding, the scale, the dropout, its seed, and whether to multiply in 8
// bits.
using LinearArguments = std::tuple<Capsules<4>, std::optional<Coding>, float, float, std::uint64_t, bool>;

Linear linear_of(const LinearArguments& arguments) {
  const auto& [tensors, coding, scale, dropout, seed, int8] = arguments;
  const auto [weights, bias, a, b] = views_of(tensors);
  return {coding ? coded_weights_of(weights, *coding) : plain_weights(weights), bias, a, b, scale, dropout, seed};
}

const Kernels& tier_of(const LinearArguments& arguments) { return active_tier(std::get<bool>(arguments)); }

void call_linear(Runtime& runtime, const LinearArguments& arguments, const Capsules<3>& x_projected_y) {
  const Linear linear = linear_of(arguments);
  const auto views = views_of(x_projected_y);
  without_gil([&] { linear_forward(runtime, tier_of(arguments), linear, views[0], views[1], views[2]); });
}

void call_linear_backward(Runtime& runtime, const LinearArguments& arguments, const Capsules<3>& x_projected_grad_y,
                          const Capsules<4>& grads, bool adds_to_weights) {
  const Linear linear = linear_of(arguments);
  const auto views = views_of(x_projected_grad_y);
  const auto [x, a, b, weights] = views_of(grads);
  const LinearGradients gradients{x, a, b, weights, adds_to_weights};
  without_gil([&] { linear_backward(runtime, tier_of(arguments), linear, views[0], views[1], views[2], gradients); });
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
  module.def("coded_bytes",
             [](const Format& format, Index out, Index in) { return Matrix::packed(format, out, in).bytes(); });
  module.def("encode_weights", convert_weights<encode_weights>);
  module.def("decode_weights", convert_weights<decode_weights>);
  module.def("linear", call_linear);
  module.def("linear_backward", call_linear_backward);
  module.def("attention", call_attention);
  module.def("attention_backward", call_attention_backward);
  module.def("rms_norm", call_rms_norm);
  module.def("rotate", call_rotate);
  module.def("score_tokens", call_score_tokens);
}

}  // namespace kt::python
