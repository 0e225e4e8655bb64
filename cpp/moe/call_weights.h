#pragma once

#include <vector>

#include "base/buffer.h"
#include "moe/layer.h"

namespace kt {

// The weights that one call multiplies by: the layer's own, and the caller's for the experts that it trains.
class CallWeights {
 public:
  static constexpr Index kFrozen = -1;

  CallWeights(const ExpertWeights& own, const TrainedExperts& trained);

  // An expert's place in the trained stacks, or kFrozen.
  Index place_of(Index expert) const { return places_.empty() ? kFrozen : places_[expert]; }

  // These are as ExpertWeights's.
  int slice_count() const { return own_.slice_count(); }
  Matrix matrix(int pool, Index expert, Projection projection) const;
  const float* bias(Index expert, Projection projection) const;

 private:
  const ExpertWeights& own_;
  const TrainedExperts& trained_;
  std::vector<Index> places_;
  Buffer biases_;  // the trained ones, laid out as the layer's own
};

}  // namespace kt
