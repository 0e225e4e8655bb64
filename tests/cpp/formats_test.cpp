// Quantised weights on every tier, against scalar definitions of the codes.
#include <cmath>

#include "support/codes.h"
#include "support/reference.h"
#include "support/tiers.h"

namespace kt::test {
namespace {

Values unpacked(const Layer& layer, Projection projection) {
  const ExpertShape& shape = layer.weights().shape();
  const Tensor weights(DType::kBf16, {shape.out(projection), shape.in(projection)});
  layer.weights().unpack(0, projection, weights.view());
  return weights.values();
}

class Formats : public TierTest {
 protected:
  static Layer one_expert(const Format& format, Index hidden, Index intermediate, int pools = 1) {
    return Layer(
        {.experts = 1, .hidden = hidden, .intermediate = intermediate, .placement = {1, pools, {}}, .format = format},
        &tier());
  }

  // Replaces the problem's weights with random quantised ones, and runs it.
  static Results run(Problem& problem, const Format& format, int threads, int pools) {
    LayerConfig config = layer_config(problem, {.placement = {threads, pools, {}}});
    config.format = format;
    Layer layer(config, &tier());
    Random random(problem.spec.seed);
    const ExpertShape shape = problem.shape();
    for (const Projection projection : shape.projections()) {
      Values& weights = problem.weights[projection] = {};
      for (Index expert = 0; expert < shape.experts; ++expert) {
        const Index in = shape.in(projection);
        const RandomMatrix drawn(random, format, shape.out(projection), in, 1.5 / std::sqrt(in));
        layer.weights().store_codes(expert, projection, drawn.matrix);
        weights.insert(weights.end(), drawn.weights.begin(), drawn.weights.end());
      }
    }
    return run_layer(layer, problem);
  }
};

TEST_P(Formats, EveryWeightIsItsCodeTimesItsScaleRoundedToBf16) {
  Random random(1);
  for (const Format& format : kFormats) {
    Layer layer = one_expert(format, 139, 201, 3);
    for (const auto& [projection, size] : {std::pair{kGate, 1e-4}, {kDown, 1e3}}) {
      const ExpertShape& shape = layer.weights().shape();
      const RandomMatrix drawn(random, format, shape.out(projection), shape.in(projection), size);
      layer.weights().store_codes(0, projection, drawn.matrix);
      EXPECT_TRUE(unpacked(layer, projection) == drawn.weights) << describe(format);
    }
  }
}

TEST_P(Formats, BackwardMultipliesByTheSameWeights) {
  Random random(3);
  for (const Format& format : kFormats) {
    Layer layer = one_expert(format, 128, 192, 2);
    const RandomMatrix drawn(random, format, 128, 192, 1);
    layer.weights().store_codes(0, kDown, drawn.matrix);
    Values weights(drawn.weights.size());
    for (Index panel = 0; panel < 3; ++panel) {
      const Matrix slice = layer.weights().matrix(panel < 2 ? 0 : 1, 0, kDown);
      std::vector<Bf16> packed(2 * kBlockElements);
      Prefetcher nothing;
      tier().pack_blocks(slice.blocks(Direction::kBackward, panel, {0, 128}), true, packed.data(), nothing);
      for (Index i = 0; i < std::ssize(packed); ++i) {
        const Index out = i / (2 * kPanel) * 2 + i % 2;
        weights[out * 192 + panel * kPanel + i / 2 % kPanel] = to_float(packed[i]);
      }
    }
    EXPECT_TRUE(weights == drawn.weights) << describe(format);
  }
}

TEST_P(Formats, OutputAndGradientsMeetTheContractWhenPoolsCutGroups) {
  for (const Format& format : kFormats) {
    Problem problem({.experts = 2, .hidden = 135, .intermediate = 197, .tokens = 9});
    const Results got = run(problem, format, 2, 3);
    EXPECT_EQ(mismatches(got, reference(problem)), "") << describe(format);
  }
}

TEST_P(Formats, ExpertsWithOneOrTwoRowsMeetTheContract) {
  for (const Format& format : kFormats) {
    Problem problem({.experts = 8, .top_k = 1, .hidden = 99, .intermediate = 70, .tokens = 12});
    for (Index slot = 0; slot < 12; ++slot) problem.expert_ids[slot] = slot % 8;
    Results got = run(problem, format, 1, 2);
    Results wanted = reference(problem);
    wanted.erase("grad_routing_weights");  // twelve sums that cancel
    EXPECT_EQ(mismatches(got, wanted), "") << describe(format);
  }
}

TEST_P(Formats, ProductsOfSeveralDepthStepsWork) {
  for (const Format& format : {kFormats[0], kFormats[8]}) {
    Problem problem({.experts = 2, .top_k = 1, .hidden = 700, .intermediate = 40, .tokens = 9});
    problem.expert_ids = {0, 1, 1, 1, 1, 1, 1, 1, 1};
    Results got = run(problem, format, 1, 1);
    Results wanted = reference(problem);
    wanted.erase("grad_routing_weights");
    EXPECT_EQ(mismatches(got, wanted), "") << describe(format);
  }
}

// With many threads these rows are cut into 32 and 1, and the last must not take the path of an expert with one row.
TEST_P(Formats, BitsDoNotDependOnTheThreadCount) {
  Problem problem({.experts = 2, .top_k = 1, .hidden = 512, .intermediate = 64, .tokens = 35});
  problem.expert_ids.assign(35, 0);
  problem.expert_ids[3] = problem.expert_ids[20] = 1;
  EXPECT_TRUE(run(problem, kFormats[6], 1, 1) == run(problem, kFormats[6], 5, 1));
}

// The bounds are a tenth above what rounding to the nearest code gives for bell-shaped weights.
TEST_P(Formats, QuantisingIsAsAccurateAsTheCodeAllowsFromAnyLayout) {
  const std::vector<std::pair<Format, double>> cases{{kFormats[0], 0.030}, {kFormats[1], 0.030}, {kFormats[4], 0.007},
                                                     {kFormats[6], 0.092}, {kFormats[8], 0.100}, {kFormats[10], 0.125}};
  Random random(2);
  const Values weights = random.bf16(Index{131} * 75, 0.02);
  for (const auto& [format, bound] : cases) {
    Layer layer = one_expert(format, 131, 75, 2);
    layer.weights().store(0, kUp, Tensor(DType::kBf16, {75, 131}, weights, Layout::kPadded).view());
    layer.weights().store(0, kGate, Tensor(DType::kF32, {75, 131}, weights, Layout::kTransposed).view());
    EXPECT_LT(relative_error(unpacked(layer, kUp), weights), bound) << describe(format);
    EXPECT_TRUE(unpacked(layer, kUp) == unpacked(layer, kGate)) << describe(format);
  }
}

TEST_P(Formats, ZerosStayZerosAndWhatIsNotFiniteIsRefused) {
  for (const Format& format : {Format(), kFormats[0], kFormats[4], kFormats[6], kFormats[8], kFormats[10]}) {
    Layer layer = one_expert(format, 37, 3);
    const Values zeros(Index{3} * 37);
    layer.weights().store(0, kUp, Tensor(DType::kBf16, {3, 37}, zeros).view());
    EXPECT_TRUE(unpacked(layer, kUp) == zeros) << describe(format);
    for (const auto& [place, value] : {std::pair{0, NAN}, {50, INFINITY}, {110, -INFINITY}, {36, NAN}}) {
      Values weights = zeros;
      weights[place] = value;
      EXPECT_THROW(layer.weights().store(0, kUp, Tensor(DType::kBf16, {3, 37}, weights).view()), std::invalid_argument)
          << describe(format);
    }
  }
}

KT_FOR_EVERY_TIER(Formats);

}  // namespace
}  // namespace kt::test
