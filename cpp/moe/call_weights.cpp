#include "moe/call_weights.h"

#include <algorithm>

namespace kt {

CallWeights::CallWeights(const ExpertWeights& own, const TrainedExperts& trained) : own_(own), trained_(trained) {
  const ExpertShape& shape = own.shape();
  if (trained.count() == 0) return;
  places_.assign(shape.experts, kFrozen);
  for (Index place = 0; place < trained.count(); ++place) places_[trained.id(place)] = place;
  if (!shape.has_bias) return;

  biases_ = Buffer(own.bias_offset(trained.count(), kGate) * size_of(DType::kF32));
  for (const Projection projection : shape.projections()) {
    const View& given = trained.stacks[projection].bias;
    const Index out = shape.out(projection);
    for (Index place = 0; place < trained.count(); ++place) {
      float* const values = biases_.as<float>() + own.bias_offset(place, projection);
      own.kernels().copy({given.matrix(place).data, given.type, given.stride[1]}, {values, DType::kF32, 1}, out, 1, 1,
                         1);
      std::fill(values + out, values + round_up(out, kPanel), 0.0F);
    }
  }
}

Matrix CallWeights::matrix(int pool, Index expert, Projection projection) const {
  const Index place = place_of(expert);
  if (place == kFrozen) return own_.matrix(pool, expert, projection);
  return own_.plain_slice(pool, trained_.stacks[projection].weights.matrix(place), projection);
}

const float* CallWeights::bias(Index expert, Projection projection) const {
  const Index place = place_of(expert);
  if (place == kFrozen || !own_.shape().has_bias) return own_.bias(expert, projection);
  return biases_.as<float>() + own_.bias_offset(place, projection);
}

}  // namespace kt
