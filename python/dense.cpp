// The layers around the experts. Each call uses the tier that is active then.
#include "bindings.h"
#include "dense/attention.h"
#include "dense/indexer.h"
#include "dense/linear.h"
#include "dense/pooling.h"
#include "dense/scan.h"
#include "dense/streams.h"
#include "dense/tokens.h"
#include "kernels/tiers.h"
#include "linear_tier.h"
#include "weights/store.h"

namespace kt::python {

struct LinearArguments {
  View plain;
  View bias;
  View a;
  View b;
  const WeightStore* packed = nullptr;  // in place of `plain`
  float scale = 1;
  float dropout = 0;
  std::uint64_t seed = 0;
  bool int8_products = false;
};

}  // namespace kt::python

KT_FROM_FIELDS(kt::python::LinearArguments, 9);
KT_FROM_FIELDS(kt::LinearGradients, 5);
KT_FROM_FIELDS(kt::Attention, 8);
KT_FROM_FIELDS(kt::AttentionGradients, 4);
KT_FROM_FIELDS(kt::Indexer, 4);
KT_FROM_FIELDS(kt::TokenGroups, 3);
KT_FROM_FIELDS(kt::WeightedStreams, 2);
KT_FROM_FIELDS(kt::RmsNorm, 3);
KT_FROM_FIELDS(kt::Rotation, 5);
KT_FROM_FIELDS(kt::Scores, 4);
KT_FROM_FIELDS(kt::scan::Tensors, 14);

namespace kt::python {
namespace {

template <class... Rest>
auto on_active_tier(void (*function)(Runtime&, const Kernels&, Rest...)) {
  return [function](Runtime& runtime, Rest... rest) { function(runtime, active_tier(), rest...); };
}

template <class... Rest>
auto on_active_tier(void (*function)(Runtime&, const Kernels&, const Linear&, Rest...)) {
  return [function](Runtime& runtime, const LinearArguments& layer, Rest... rest) {
    const auto& [plain, bias, a, b, packed, scale, dropout, seed, int8_products] = layer;
    require(packed == nullptr || packed->layout().spec().dense, "these packed weights are not a linear layer's");
    const auto lock = packed != nullptr ? packed->lock_complete() : std::shared_lock<std::shared_mutex>();
    const Matrix weights = packed != nullptr ? packed->matrix(0, 0, 0) : plain_weights(plain);
    function(runtime, linear_tier(int8_products), {weights, bias, a, b, scale, dropout, seed}, rest...);
  };
}

template <class... Rest>
auto on_active_tier(void (*function)(Runtime&, const Kernels&, const scan::Call&, Rest...)) {
  return [function](Runtime& runtime, const scan::Tensors& inputs, std::string_view rule, std::string_view gate,
                    float epsilon, const View& saved, Rest... rest) {
    const scan::Call call{inputs, parse<scan::Rule>("rule", rule, std::array{"delta", "mamba"}),
                          parse<scan::Gate>("gate", gate, std::array{"silu", "sigmoid"}), epsilon, saved};
    function(runtime, active_tier(), call, rest...);
  };
}

std::shared_ptr<Runtime> get_runtime(int threads, int pools) {
  return without_gil([&] { return Runtime::get({threads, pools, {}}); });
}

}  // namespace

void bind_dense(py::module_& module) {
  module.attr("MAX_HEAD_WIDTH") = kMaxHeadWidth;
  module.attr("SCAN_SAVED_EVERY") = scan::kSavedEvery;
  module.attr("MAX_STREAMS") = kMaxStreams;
  module.attr("MAX_SINKHORN_STEPS") = kMaxSinkhornSteps;
  py::class_<Pages>(module, "Pages", py::buffer_protocol()).def_buffer([](const Pages& pages) {
    return py::buffer_info(reinterpret_cast<std::uint8_t*>(pages.data()), pages.bytes());
  });
  py::class_<Runtime, std::shared_ptr<Runtime>>(module, "Runtime")
      .def(py::init(&get_runtime))
      .def_property_readonly("nodes", [](const Runtime& runtime) { return runtime.plan().nodes_of(kAllPools); })
      .def("allocate", [](const Runtime& runtime, Index bytes) { return runtime.allocate(kAllPools, bytes); });
  module.def("linear", on_active_tier(linear_forward), WithoutGil());
  module.def("linear_backward", on_active_tier(linear_backward), WithoutGil());
  module.def("attention", on_active_tier(attention_forward), WithoutGil());
  module.def("attention_backward", on_active_tier(attention_backward), WithoutGil());
  module.def("select_keys", on_active_tier(select_keys), WithoutGil());
  module.def("pool_groups", on_active_tier(pool_groups), WithoutGil());
  module.def("mix_streams", on_active_tier(mix_streams), WithoutGil());
  module.def("dot_streams", on_active_tier(dot_streams), WithoutGil());
  module.def("gated_mean", on_active_tier(gated_mean), WithoutGil());
  module.def("sinkhorn", sinkhorn, WithoutGil());
  module.def("rms_norm", on_active_tier(rms_norm), WithoutGil());
  module.def("swiglu", on_active_tier(swiglu), WithoutGil());
  module.def("rotate", on_active_tier(rotate), WithoutGil());
  module.def("score_tokens", on_active_tier(score_tokens), WithoutGil());
  module.def("scan", on_active_tier(scan::forward), WithoutGil());
  module.def("scan_backward", on_active_tier(scan::backward), WithoutGil());
}

}  // namespace kt::python
