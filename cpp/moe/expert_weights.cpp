#include "moe/expert_weights.h"

#include <algorithm>

#include "base/error.h"

namespace kt {
namespace {

LayerSpec spec_of(const ExpertShape& shape) {
  for (const auto& [name, size] : {std::pair{"hidden", shape.hidden}, {"intermediate", shape.intermediate}})
    require(size >= 1 && size <= kMaxFeatures, "the ", name, " size must be from 1 to ", kMaxFeatures, ", not ", size);
  LayerSpec spec{.projections = {}, .experts = shape.experts, .has_bias = shape.has_bias, .plain = shape.plain};
  for (const Projection projection : kProjections) {
    spec.projections.push_back({.name = kProjectionNames[projection],
                                .format = shape.format_of(projection),
                                .out = shape.out(projection),
                                .in = shape.in(projection),
                                .cuts_inputs = projection == kDown,
                                .absent = projection == kGate && !shape.has_gate});
  }
  return spec;
}

}  // namespace

void check_stack(const std::string& name, const ExpertShape& shape, Index count, Projection projection,
                 const Stack& stack) {
  if (stack.weights) {
    require_shape(name + " weights", stack.weights, {count, shape.out(projection), shape.in(projection)});
    require_float(name + " weights", stack.weights);
    require(stack.weights.has_unit_stride(2), name, " weights must have rows of adjacent values");
  }
  if (stack.bias) {
    require(shape.has_bias, "this layer was built without biases");
    require_shape(name + " bias", stack.bias, {count, shape.out(projection)});
    require_float(name + " bias", stack.bias);
  }
}

ExpertWeights::ExpertWeights(const ExpertShape& shape, std::shared_ptr<Runtime> runtime, const Kernels& kernels)
    : WeightStore(spec_of(shape), std::move(runtime), kernels), shape_(shape) {}

void ExpertWeights::borrow(Projection projection, const View& stack) {
  require(shape_.plain, "this layer packs its weights, and cannot borrow them");
  require(projection != kGate || shape_.has_gate, "this layer's activation has no gate");
  check_stack(concat("the ", kProjectionNames[projection]), shape_, shape_.experts, projection, {stack});
  const std::scoped_lock lock(mutex());
  borrowed_[projection] = stack;
}

CallWeights::CallWeights(const ExpertWeights& own, const TrainedExperts& trained) : own_(own), trained_(trained) {
  const ExpertShape& shape = own.shape();
  if (trained.count() == 0) return;
  places_.assign(shape.experts, kFrozen);
  for (Index place = 0; place < trained.count(); ++place) places_[trained.id(place)] = place;
  if (!shape.has_bias) return;

  biases_ = Buffer(own.layout().bias_offset(trained.count(), 0) * size_of(DType::kF32));
  for (const Projection projection : shape.projections()) {
    const View& given = trained.stacks[projection].bias;
    const Index out = shape.out(projection);
    for (Index place = 0; place < trained.count(); ++place) {
      float* const values = biases_.as<float>() + own.layout().bias_offset(place, projection);
      own.kernels().copy({given.matrix(place).data, given.type, given.stride[1]}, {values, DType::kF32, 1}, out, 1, 1,
                         1);
      std::fill(values + out, values + round_up(out, kPanel), 0.0F);
    }
  }
}

Matrix CallWeights::matrix(int pool, Index expert, Projection projection) const {
  const Index place = place_of(expert);
  if (place == kFrozen && !own_.shape().plain) return own_.matrix(pool, expert, projection);
  const Rows rows =
      place == kFrozen ? own_.borrowed(projection).matrix(expert) : trained_.stacks[projection].weights.matrix(place);
  return own_.layout().plain_matrix(pool, rows, projection);
}

const float* CallWeights::bias(Index expert, Projection projection) const {
  const Index place = place_of(expert);
  if (place == kFrozen || !own_.shape().has_bias) return own_.bias(expert, projection);
  return biases_.as<float>() + own_.layout().bias_offset(place, projection);
}

}  // namespace kt
