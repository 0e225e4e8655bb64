// The layer as a libtorch autograd function.
#pragma once

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <array>
#include <vector>

#include "base/error.h"
#include "moe/layer.h"

namespace kt {

// `scale * b[e] a[e]` is added to expert e's matrix. `a` is [experts, rank, in] and `b` is [experts, out, rank].
struct TorchLora {
  at::Tensor a;
  at::Tensor b;
  float scale = 1;
};

// For gate, up and down. Leave a projection's tensors undefined to give it no adapter.
using TorchAdapters = std::array<TorchLora, 3>;

namespace torch_detail {

inline View view_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const auto type = tensor.scalar_type();
  require(tensor.is_cpu(), "tensors must be on the CPU, not on ", tensor.device().str());
  require(tensor.dim() >= 1 && tensor.dim() <= 3, "tensors must have one to three dimensions, not ", tensor.dim());
  require(type == at::kBFloat16 || type == at::kFloat || type == at::kLong,
          "tensors must be bfloat16, float32 or int64, not ", c10::toString(type));
  const DType float_type = type == at::kFloat ? DType::kF32 : DType::kBf16;
  View view{tensor.data_ptr(), type == at::kLong ? DType::kI64 : float_type, static_cast<int>(tensor.dim())};
  for (int dim = 0; dim < view.dims; ++dim) {
    view.shape[dim] = tensor.size(dim);
    view.stride[dim] = tensor.stride(dim);
  }
  return view;
}

// A graph holds one, so the weights outlive it.
struct SharedLayer : torch::CustomClassHolder {
  explicit SharedLayer(const LayerConfig& config) : layer(config) {}
  Layer layer;
};

struct Call : torch::CustomClassHolder {
  c10::intrusive_ptr<SharedLayer> shared;
  std::array<float, 3> scales{};
  Rule rule = Rule::kExact;
  bool saves = false;
  // Where each of the six factors is among the function's tensors, or -1. Autograd takes no undefined ones.
  std::array<int, 6> places{};

  std::array<Factors, 3> factors(at::TensorList tensors) const {
    const auto at_place = [&](int place) { return place < 0 ? View() : view_of(tensors[place]); };
    return {{{at_place(places[0]), at_place(places[1])},
             {at_place(places[2]), at_place(places[3])},
             {at_place(places[4]), at_place(places[5])}}};
  }

  Inputs inputs(const at::Tensor& rounded_x, at::TensorList tensors) const {
    return {view_of(rounded_x), view_of(tensors[1]), view_of(tensors[2]), factors(tensors), scales};
  }
};

// Its tensors are x, the ids, the routing weights, and the factors that exist.
struct Function : torch::autograd::Function<Function> {
  using Tensors = torch::autograd::variable_list;

  static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList tensors,
                            const c10::intrusive_ptr<Call>& call) {
    const Layer& layer = call->shared->layer;
    const at::Tensor x = tensors[0].to(at::kBFloat16);
    const Inputs inputs = call->inputs(x, tensors);
    at::Tensor output = at::empty_like(tensors[0]);
    if (!call->saves) {
      layer.forward(inputs, view_of(output));
      return output;
    }
    const at::Tensor preactivations = at::empty({tensors[1].numel(), layer.preactivation_width()}, at::kBFloat16);
    const at::Tensor products = at::empty({tensors[1].numel(), lora_product_width(inputs)}, at::kFloat);
    layer.forward(inputs, view_of(output), {view_of(preactivations), view_of(products)});
    Tensors saved = tensors.vec();
    saved.insert(saved.end(), {preactivations, products});
    context->save_for_backward(saved);
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return output;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grad_outputs) {
    require(!at::GradMode::is_enabled(), "the expert layer has no second derivative");
    const auto call = c10::static_intrusive_pointer_cast<Call>(context->saved_data["call"].toCapsule());
    const Tensors saved = context->get_saved_variables();
    const std::size_t count = saved.size() - 2;
    Tensors grads(count + 1);
    for (std::size_t i = 0; i < count; ++i) {
      if (i == 0 || i == 2 || context->needs_input_grad(i)) grads[i] = at::empty_like(saved[i]);
    }
    const at::Tensor x = saved[0].to(at::kBFloat16);
    const at::Tensor grad_output = grad_outputs[0].to(at::kBFloat16).contiguous();
    call->shared->layer.backward(call->inputs(x, saved), {view_of(saved[count]), view_of(saved[count + 1])},
                                 view_of(grad_output), call->rule,
                                 {view_of(grads[0]), view_of(grads[2]), call->factors(grads)});
    return grads;
  }
};

}  // namespace torch_detail

// Frozen SiLU experts. Copies share one set of packed weights.
class TorchExperts {
 public:
  // Gate and up are [experts, intermediate, hidden] and down is [experts, hidden, intermediate], in BF16 or FP32.
  TorchExperts(const at::Tensor& gate, const at::Tensor& up, const at::Tensor& down, const Placement& placement = {}) {
    require(gate.dim() == 3, "gate must be [experts, intermediate, hidden]");
    require(up.size(0) == gate.size(0) && down.size(0) == gate.size(0), "gate, up and down must hold as many experts");
    shared_ = c10::make_intrusive<torch_detail::SharedLayer>(LayerConfig{
        .experts = gate.size(0), .hidden = gate.size(2), .intermediate = gate.size(1), .placement = placement});
    const std::array stacks{gate, up, down};
    for (Index expert = 0; expert < gate.size(0); ++expert) {
      for (const Projection projection : kProjections) {
        const at::Tensor matrix = stacks[projection][expert].contiguous();
        shared_->layer.weights().store(expert, projection, torch_detail::view_of(matrix));
      }
    }
  }

  // x is [tokens, hidden], BF16 or FP32; the ids and weights are [tokens, top_k]. Gradients reach x, the weights and
  // the adapters.
  at::Tensor operator()(const at::Tensor& x, const at::Tensor& expert_ids, const at::Tensor& routing_weights,
                        const TorchAdapters& adapters = {}, Rule rule = Rule::kExact) const {
    require(!expert_ids.is_floating_point(), "expert_ids must hold integers");
    std::vector<at::Tensor> tensors{x.contiguous(), expert_ids.to(at::kLong).contiguous(),
                                    routing_weights.to(at::kFloat).contiguous()};
    auto call = c10::make_intrusive<torch_detail::Call>();
    call->shared = shared_;
    call->rule = rule;
    for (std::size_t i = 0; i < call->places.size(); ++i) {
      const TorchLora& lora = adapters[i / 2];
      const at::Tensor& factor = i % 2 == 0 ? lora.a : lora.b;
      call->scales[i / 2] = lora.scale;
      call->places[i] = factor.defined() ? static_cast<int>(tensors.size()) : -1;
      if (factor.defined()) tensors.push_back(factor);
    }
    for (const at::Tensor& tensor : tensors) call->saves |= at::GradMode::is_enabled() && tensor.requires_grad();
    return torch_detail::Function::apply(at::TensorList(tensors), call);
  }

 private:
  c10::intrusive_ptr<torch_detail::SharedLayer> shared_;
};

}  // namespace kt
