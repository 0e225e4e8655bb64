#pragma once

#include <array>
#include <optional>
#include <span>

#include "base/buffer.h"
#include "weights/store.h"

namespace kt {

// Unscoped, since it indexes arrays.
enum Projection : std::uint8_t { kGate, kUp, kDown };  // NOLINT(cppcoreguidelines-use-enum-class)

inline constexpr std::array kProjections{kGate, kUp, kDown};
inline constexpr std::array kProjectionNames{"gate", "up", "down"};

struct ExpertShape {
  Index experts = 0;
  Index hidden = 0;
  Index intermediate = 0;
  bool has_gate = true;
  bool has_bias = false;
  Format format{};
  bool plain = false;  // the weights are the caller's row-major BF16 tensors
  // Where they differ from `format`.
  std::optional<Format> gate_format{};
  std::optional<Format> down_format{};

  Format format_of(Projection projection) const {
    if (projection == kUp) return format;
    return (projection == kGate ? gate_format : down_format).value_or(format);
  }

  Index in(Projection projection) const { return projection == kDown ? intermediate : hidden; }
  Index out(Projection projection) const { return projection == kDown ? hidden : intermediate; }

  // Both sizes are padded with zeros to whole panels.
  Index hidden_panels() const { return ceil_div(hidden, kPanel); }
  Index intermediate_panels() const { return ceil_div(intermediate, kPanel); }

  std::span<const Projection> projections() const { return std::span(kProjections).subspan(has_gate ? 0 : 1); }
  // Those that lead from the hidden size to the intermediate one.
  std::span<const Projection> inward() const { return projections().first(has_gate ? 2 : 1); }
};

// One projection of some experts, in the caller's tensors: each BF16 or FP32. Products round FP32 weights to BF16.
struct Stack {
  View weights;  // [experts, out, in], with a unit stride along its rows
  View bias{};   // [experts, out], if the layer has biases
};

// Throws unless each tensor that `stack` has is that of `count` experts.
void check_stack(const std::string& name, const ExpertShape& shape, Index count, Projection projection,
                 const Stack& stack);

// Experts whose weights are the caller's, in place of the layer's own. If they are all, a plain layer needs no others.
struct TrainedExperts {
  View ids;  // int64, dense and ascending
  std::array<Stack, 3> stacks{};

  Index count() const { return ids.shape[0]; }
  Index id(Index place) const { return static_cast<const std::int64_t*>(ids.data)[place]; }
};

// The store of a layer's experts. The pools share out the intermediate dimension: rows of gate and up, columns of down.
class ExpertWeights : public WeightStore {
 public:
  ExpertWeights(const ExpertShape& shape, std::shared_ptr<Runtime> runtime, const Kernels& kernels);

  // For a plain layer: every call takes from `stack` the experts that it does not bring itself, and reads it just as it
  // reads their `Stack::weights`. It is neither copied nor checked for values that are not finite. It must outlive its
  // use, and may change between calls.
  void borrow(Projection projection, const View& stack);

  const ExpertShape& shape() const { return shape_; }
  const View& borrowed(Projection projection) const { return borrowed_[projection]; }

 private:
  ExpertShape shape_;
  std::array<View, 3> borrowed_;
};

// The weights that one call multiplies by. Only here are the caller's tensors told from the packed matrices.
class CallWeights {
 public:
  static constexpr Index kFrozen = -1;

  CallWeights(const ExpertWeights& own, const TrainedExperts& trained);

  // An expert's place in the trained stacks, or kFrozen.
  Index place_of(Index expert) const { return places_.empty() ? kFrozen : places_[expert]; }

  // These are as WeightStore's.
  int slice_count() const { return own_.layout().slice_count(); }
  Matrix matrix(int pool, Index expert, Projection projection) const;
  const float* bias(Index expert, Projection projection) const;

 private:
  const ExpertWeights& own_;
  const TrainedExperts& trained_;
  std::vector<Index> places_;
  Buffer biases_;  // the trained ones, laid out as the layer's own
};

}  // namespace kt
