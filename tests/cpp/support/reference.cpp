#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace kt::test {
namespace {

constexpr double kDelta = 1e-6;

std::uint64_t split_mix(std::uint64_t z) {
  z ^= z >> 30;
  z *= 0xbf58476d1ce4e5b9;
  z ^= z >> 27;
  z *= 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

// One expert's matrix in a stack of them.
struct Matrix {
  Index first;
  Index rows;
  Index columns;

  Values times(const Values& stack, const Values& vector) const {
    Values result(rows);
    for (Index i = 0; i < rows; ++i) {
      double sum = 0;
      for (Index j = 0; j < columns; ++j) sum += stack[first + i * columns + j] * vector[j];
      result[i] = sum;
    }
    return result;
  }

  Values transposed_times(const Values& stack, const Values& vector) const {
    Values result(columns);
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < columns; ++j) result[j] += stack[first + i * columns + j] * vector[i];
    }
    return result;
  }

  void add_outer(Values& stack, double factor, const Values& left, const Values& right) const {
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < columns; ++j) stack[first + i * columns + j] += factor * left[i] * right[j];
    }
  }
};

// One projection of one slot.
class Linear {
 public:
  Linear(const Problem& problem, Index slot, Projection projection, const Values& input)
      : problem_(problem),
        projection_(projection),
        owner_(projection == kUp && problem.spec.shared_a ? kGate : projection),
        expert_(problem.expert_ids[slot]),
        in_(problem.shape().in(projection)),
        out_(problem.shape().out(projection)),
        rank_(problem.spec.ranks[projection]),
        output_(out_) {
    if (problem.weights[projection].empty()) return;
    output_ = w().times(problem.weights[projection], input);
    for (Index i = 0; i < out_ && problem.spec.has_bias; ++i)
      output_[i] += problem.biases[projection][expert_ * out_ + i];
    const double dropout = problem.spec.dropout;
    const std::uint32_t key =
        split_mix(split_mix(problem.spec.seed) + (3 * slot + owner_ + 1) * 0x9e3779b97f4a7c15) >> 32;
    for (Index j = 0; j < in_; ++j) {
      mask_.push_back(dropout_hash(key, j) < std::floor(dropout * 0x1p32) ? 0 : 1 / (1 - dropout));
      dropped_.push_back(mask_[j] * input[j]);
    }
    narrow_ = a().times(problem.a[owner_], dropped_);
    const Values term = b().times(problem.b[projection], narrow_);
    for (Index i = 0; i < out_; ++i) output_[i] += problem.scales[projection] * term[i];
  }

  const Values& output() const { return output_; }

  // Adds to the adapter's gradients, and returns the input's.
  Values backward(const Values& grad, Results& results) const {
    if (problem_.weights[projection_].empty()) return Values(in_);
    Values grad_input = w().transposed_times(problem_.weights[projection_], grad);
    const Rule rule = problem_.spec.rule;
    if (rank_ == 0 || rule == Rule::kSkip) return grad_input;
    const double scale = problem_.scales[projection_];
    const Values grad_narrow = b().transposed_times(problem_.b[projection_], grad);
    b().add_outer(results.at(gradient_name(projection_, 'b')), scale, grad, narrow_);
    a().add_outer(results.at(gradient_name(owner_, 'a')), scale, grad_narrow, dropped_);
    if (rule == Rule::kContract && projection_ == kDown) return grad_input;
    const Values term = a().transposed_times(problem_.a[owner_], grad_narrow);
    for (Index j = 0; j < in_; ++j) grad_input[j] += scale * mask_[j] * term[j];
    return grad_input;
  }

 private:
  Matrix w() const { return {expert_ * out_ * in_, out_, in_}; }
  Matrix a() const { return {expert_ * rank_ * in_, rank_, in_}; }
  Matrix b() const { return {expert_ * out_ * rank_, out_, rank_}; }

  const Problem& problem_;
  Projection projection_;
  Projection owner_;  // of the A and the mask
  Index expert_;
  Index in_;
  Index out_;
  Index rank_;
  Values output_;
  Values mask_;
  Values dropped_;
  Values narrow_;
};

bool is_here(const Problem& problem, Index slot) {
  return problem.expert_ids[slot] >= 0 && problem.expert_ids[slot] < problem.spec.experts;
}

Values token_of(const Values& tokens, const Spec& spec, Index slot) {
  const auto first = tokens.begin() + slot / spec.top_k * spec.hidden;
  return {first, first + spec.hidden};
}

void add_slot(const Problem& problem, Index slot, Results& results) {
  const Spec& spec = problem.spec;
  const Index first = slot / spec.top_k * spec.hidden;
  const Values x = token_of(problem.x, spec, slot);
  const Linear gate(problem, slot, kGate, x);
  const Linear up(problem, slot, kUp, x);
  Values h(spec.intermediate);
  for (Index i = 0; i < spec.intermediate; ++i) h[i] = activated(spec.activation, gate.output()[i], up.output()[i]);
  const Linear down(problem, slot, kDown, h);

  Values grad = token_of(problem.grad_output, spec, slot);
  Values& output = results.at("output");
  double& grad_weight = results.at("grad_routing_weights")[slot];
  for (Index i = 0; i < spec.hidden; ++i) {
    output[first + i] += problem.routing_weights[slot] * down.output()[i];
    grad_weight += grad[i] * down.output()[i];
    grad[i] *= problem.routing_weights[slot];
  }
  Values grad_gate = down.backward(grad, results);
  Values grad_up = grad_gate;
  for (Index i = 0; i < spec.intermediate; ++i) {
    grad_gate[i] *= activated_by_gate(spec.activation, gate.output()[i], up.output()[i]);
    grad_up[i] *= activated_by_up(spec.activation, gate.output()[i], up.output()[i]);
  }
  const Values through_gate = gate.backward(grad_gate, results);
  const Values through_up = up.backward(grad_up, results);
  Values& grad_x = results.at("grad_x");
  for (Index i = 0; i < spec.hidden; ++i) grad_x[first + i] += through_gate[i] + through_up[i];
}

}  // namespace

Results reference(const Problem& problem) {
  Results results{{"output", Values(problem.x.size())},
                  {"grad_x", Values(problem.x.size())},
                  {"grad_routing_weights", Values(problem.expert_ids.size())}};
  for (const Projection projection : kProjections) {
    if (!problem.a[projection].empty()) results[gradient_name(projection, 'a')].resize(problem.a[projection].size());
    if (!problem.b[projection].empty()) results[gradient_name(projection, 'b')].resize(problem.b[projection].size());
  }
  for (Index slot = 0; slot < std::ssize(problem.expert_ids); ++slot) {
    if (is_here(problem, slot)) add_slot(problem, slot, results);
  }
  return results;
}

double activated(const Activation& activation, double gate, double up) {
  const double limit = activation.limit;
  const double up_limit = activation.up_limit;
  const double low_gate = std::min(gate, limit);
  const double low_up = std::clamp(up, -up_limit, up_limit);
  switch (activation.kind) {
    case Activation::Kind::kSilu:
      return gate / (1 + std::exp(-gate)) * up;
    case Activation::Kind::kGeluTanh:
      return gate / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * gate * gate * gate))) * up;
    case Activation::Kind::kClampedSilu:
      return low_gate / (1 + std::exp(-low_gate)) * low_up;
    case Activation::Kind::kClampedSwish:
      return low_gate / (1 + std::exp(-activation.alpha * low_gate)) * (low_up + 1);
    case Activation::Kind::kRelu2:
      return up > 0 ? up * up : 0;
    case Activation::Kind::kSoftcapped:
      return limit * std::tanh(gate / limit) / (1 + std::exp(-gate)) * up_limit * std::tanh(up / up_limit);
  }
  return NAN;
}

double activated_by_gate(const Activation& activation, double gate, double up) {
  return (activated(activation, gate + kDelta, up) - activated(activation, gate - kDelta, up)) / (2 * kDelta);
}

double activated_by_up(const Activation& activation, double gate, double up) {
  return (activated(activation, gate, up + kDelta) - activated(activation, gate, up - kDelta)) / (2 * kDelta);
}

std::uint32_t dropout_hash(std::uint32_t row_key, Index column) {
  std::uint32_t z = row_key + static_cast<std::uint32_t>(column) * 0x9e3779b9;
  z ^= z >> 16;
  z *= 0x85ebca6b;
  z ^= z >> 13;
  z *= 0xc2b2ae35;
  return z ^ (z >> 16);
}

void remove_slots_at_the_clamp(Problem& problem) {
  const auto is_near = [&](double value) { return std::abs(std::abs(value) - problem.spec.activation.limit) < 0.005; };
  for (Index slot = 0; slot < std::ssize(problem.expert_ids); ++slot) {
    for (const Projection projection : {kGate, kUp}) {
      if (!is_here(problem, slot)) break;
      const Linear linear(problem, slot, projection, token_of(problem.x, problem.spec, slot));
      if (std::ranges::any_of(linear.output(), is_near)) problem.expert_ids[slot] = -1;
    }
  }
}

}  // namespace kt::test
