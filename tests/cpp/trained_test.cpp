// The gradients of the experts' own weights, and AdamW, on every tier.
#include "support/reference.h"
#include "support/tiers.h"

namespace kt::test {
namespace {

// With A the identity and B zero, an adapter changes nothing, and B's gradient is that of the weights.
Results reference_gradients(Problem problem) {
  const ExpertShape shape = problem.shape();
  for (const Projection projection : kProjections) {
    const Index in = problem.spec.ranks[projection] = shape.in(projection);
    problem.a[projection].assign(shape.experts * in * in, 0);
    for (Index row = 0; row < shape.experts * in; ++row) problem.a[projection][row * in + row % in] = 1;
    problem.b[projection].assign(shape.experts * shape.out(projection) * in, 0);
    problem.scales[projection] = 1;
  }
  Results results = reference(problem);
  std::erase_if(results, [](const auto& entry) { return !entry.first.ends_with("_b"); });
  return results;
}

// With the least scratch, expert 1 spans three waves. Expert 2 is idle.
Problem problem_to_train() {
  Problem problem({.experts = 4, .hidden = 41, .intermediate = 107, .tokens = 350, .ranks = {}, .has_bias = true});
  for (Index slot = 0; slot < std::ssize(problem.expert_ids); ++slot) {
    if (slot % 4 != 0 || problem.expert_ids[slot] == 2) problem.expert_ids[slot] = 1;
  }
  return problem;
}

// A plain layer whose calls bring every expert.
class Training {
 public:
  Training(const Kernels& kernels, const Problem& problem, int threads)
      : problem_(problem), layer_(config_of(problem, threads), &kernels) {
    const ExpertShape shape = problem.shape();
    for (const Projection projection : kProjections) {
      const std::vector<Index> size{shape.experts, shape.out(projection), shape.in(projection)};
      weights[projection] = Tensor(DType::kBf16, size, problem.weights[projection]);
      gradients[projection] = Tensor(DType::kBf16, size);
      biases_[projection] = Tensor(DType::kBf16, {size[0], size[1]}, problem.biases[projection]);
      codes_[projection].resize(2 * size[0] * size[1] * size[2]);
      exponents_[projection].resize(2 * size[0] * size[1]);
    }
  }

  static View as_matrix(const Tensor& tensor) {
    const View stack = tensor.view();
    return View::dense(stack.data, stack.type, {stack.shape[0] * stack.shape[1], stack.shape[2]});
  }

  AdamWStep first_step(Projection projection) {
    const View matrix = as_matrix(weights[projection]);
    const Moments moments{View::dense(codes_[projection].data(), DType::kU8, {matrix.shape[0], 2 * matrix.shape[1]}),
                          View::dense(exponents_[projection].data(), DType::kU8, {matrix.shape[0], 2})};
    return {layer_.weights().kernels(), matrix, moments, {0.01, 0.9, 0.999, 1e-8, 0.5, 1, 7}};
  }

  void update(Projection projection) {
    first_step(projection).run(layer_.weights().runtime(), as_matrix(gradients[projection]));
  }

  // Into `gradients`, or through `steps`.
  void backward(std::span<const AdamWStep> steps = {}) {
    const Spec& spec = problem_.spec;
    const Tensor x(DType::kBf16, {spec.tokens, spec.hidden}, problem_.x);
    const Tensor routing(DType::kF32, {spec.tokens, spec.top_k}, problem_.routing_weights);
    std::vector<Index> ids = problem_.expert_ids;
    std::array<Index, 4> trained{0, 1, 2, 3};
    Inputs inputs{x.view(), View::dense(ids.data(), DType::kI64, {spec.tokens, spec.top_k}), routing.view()};
    inputs.trained.ids = View::dense(trained.data(), DType::kI64, {spec.experts});
    const Tensor rows(DType::kBf16, {spec.tokens, spec.hidden});
    const Tensor grad_routing(DType::kF32, {spec.tokens, spec.top_k});
    Gradients targets{rows.view(), grad_routing.view()};
    for (const Projection projection : kProjections) {
      inputs.trained.stacks[projection] = {weights[projection].view(), biases_[projection].view()};
      targets.trained[projection] =
          steps.empty() ? StackGradients{gradients[projection].view(), {}} : StackGradients{{}, {}, &steps[projection]};
    }
    const Tensor preactivations(DType::kBf16, {std::ssize(ids), layer_.preactivation_width()});
    const Tensor products(DType::kF32, {std::ssize(ids), 0});
    const Saved saved{preactivations.view(), products.view()};
    layer_.forward(inputs, rows.view(), saved);
    const Tensor grad_output(DType::kBf16, {spec.tokens, spec.hidden}, problem_.grad_output);
    layer_.backward(inputs, saved, grad_output.view(), Rule::kExact, targets);
  }

  std::array<Tensor, 3> weights;
  std::array<Tensor, 3> gradients;

 private:
  static LayerConfig config_of(const Problem& problem, int threads) {
    LayerConfig config = layer_config(problem, {.placement = {threads, 2, {}}, .scratch_budget = 0});
    config.plain = true;
    return config;
  }

  const Problem& problem_;
  Layer layer_;
  std::array<Tensor, 3> biases_;
  std::array<std::vector<std::uint8_t>, 3> codes_;
  std::array<std::vector<std::uint8_t>, 3> exponents_;
};

class TrainedExpertsTest : public TierTest {};

TEST_P(TrainedExpertsTest, GradientsAgreeWithFloat64AndTheUpdateInBackwardWithTheOrdinaryOne) {
  static const Problem problem = problem_to_train();
  static const Results wanted = reference_gradients(problem);
  Training ordinary(tier(), problem, 2);
  ordinary.backward();
  Training fused(tier(), problem, 5);
  fused.backward(std::array{fused.first_step(kGate), fused.first_step(kUp), fused.first_step(kDown)});

  Results got;
  for (const Projection projection : kProjections) {
    got[gradient_name(projection, 'b')] = ordinary.gradients[projection].values();
    ordinary.update(projection);
    EXPECT_TRUE(ordinary.gradients[projection].surroundings_are_intact());
    EXPECT_TRUE(fused.weights[projection].surroundings_are_intact());
    EXPECT_TRUE(fused.weights[projection].values() == ordinary.weights[projection].values());
    EXPECT_GT(relative_error(fused.weights[projection].values(), problem.weights[projection]), 0.01);
  }
  ASSERT_EQ(wanted.size(), 3);
  EXPECT_EQ(mismatches(got, wanted), "");
}

TEST_P(TrainedExpertsTest, AnUpdateOfOtherWeightsIsRefused) {
  const Problem problem = problem_to_train();
  Training training(tier(), problem, 2);
  const std::array steps{training.first_step(kUp), training.first_step(kGate), training.first_step(kDown)};
  EXPECT_THROW(training.backward(steps), std::invalid_argument);
  EXPECT_TRUE(training.weights[kDown].values() == problem.weights[kDown]);
}

KT_FOR_EVERY_TIER(TrainedExpertsTest);

}  // namespace
}  // namespace kt::test
