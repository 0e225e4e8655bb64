// Whole layers, forward and backward, on every tier, against the float64 reference.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "moe/schedule.h"
#include "support/reference.h"
#include "support/tiers.h"

namespace kt::test {
namespace {

using Kind = Activation::Kind;

Call on(int threads, int pools) { return {.placement = {.threads = threads, .pools = pools, .numa_nodes = {}}}; }

// With the least scratch a wave has kRowBlock rows. Expert 1 then spans three waves, and shares the last.
Problem problem_of_several_waves() {
  Problem problem({.experts = 4, .hidden = 40, .intermediate = 70, .tokens = 350, .dropout = 0.1F});
  for (Index slot = 0; slot < std::ssize(problem.expert_ids); ++slot) {
    if (slot % 4 != 0) problem.expert_ids[slot] = 1;
  }
  EXPECT_GT(std::count(problem.expert_ids.begin(), problem.expert_ids.end(), 1), 2 * kRowBlock);
  return problem;
}

void fill_scratch_with_nan(Runtime& runtime) {
  constexpr Index kPoolBytes = Index{2} << 20;
  Runtime::Lease lease(runtime);
  for (int pool = kAllPools; pool < std::ssize(lease.plan().pools); ++pool) {
    std::memset(lease.scratch(pool, kPoolBytes), 0xff, kPoolBytes);
  }
  for (const Index tasks : {1, 16}) {
    lease.run("test", even_tasks(tasks, 1), [](Worker& worker) {
      while (worker.tasks.take() != nullptr) std::memset(worker.scratch, 0xff, kWorkerScratchBytes);
    });
  }
}

class WholeLayer : public TierTest {
 protected:
  static std::string faults(const Problem& problem, const Call& call = {}) {
    return mismatches(run_layer(tier(), problem, call), reference(problem));
  }
  static std::string faults(const Spec& spec, const Call& call = {}) { return faults(Problem(spec), call); }
};

TEST_P(WholeLayer, OutputAndAllEightGradientsMeetTheContract) {
  const Problem problem({.hidden = 128, .intermediate = 192, .tokens = 50, .ranks = {16, 16, 16}});
  const Results wanted = reference(problem);
  ASSERT_EQ(wanted.size(), 9);
  EXPECT_EQ(mismatches(run_layer(tier(), problem, on(2, 2)), wanted), "");
}

TEST_P(WholeLayer, AnySizeWorks) {
  EXPECT_EQ(faults({.hidden = 33, .intermediate = 17}), "");
  EXPECT_EQ(faults({.hidden = 65, .intermediate = 127}), "");
  EXPECT_EQ(faults({.experts = 24, .hidden = 7, .intermediate = 5, .tokens = 120}), "");
}

TEST_P(WholeLayer, SizesBeyondOneDepthStepWork) {
  EXPECT_EQ(faults({.experts = 2, .hidden = 1101, .intermediate = 30, .tokens = 12}), "");
  EXPECT_EQ(faults({.experts = 2, .hidden = 30, .intermediate = 1101, .tokens = 12}), "");
}

// Sizes of whole panels let a tier read the tokens where they lie. The rows of an expert pick its depth step, which so
// changes while the next expert's weights are already being prepared.
TEST_P(WholeLayer, ExpertsOfVeryDifferentSizesMayFollowEachOther) {
  for (const float dropout : {0.0F, 0.2F}) {
    Problem problem({.experts = 5, .top_k = 1, .hidden = 320, .intermediate = 192, .tokens = 140, .dropout = dropout});
    problem.expert_ids.assign(problem.expert_ids.size(), 0);
    Index slot = 0;
    for (const auto& [expert, rows] : {std::pair{1, 9}, {2, 2}, {3, 20}, {4, 8}}) {
      for (int row = 0; row < rows; ++row, slot += 3) problem.expert_ids[slot] = expert;
    }
    EXPECT_EQ(faults(problem, on(1, 1)), "") << dropout;
  }
}

TEST_P(WholeLayer, NoTokensGiveZeroAdapterGradients) { EXPECT_EQ(faults({.tokens = 0}), ""); }

TEST_P(WholeLayer, ExpertsWithOneRowOrAFewWork) { EXPECT_EQ(faults({.experts = 16, .tokens = 16}), ""); }

TEST_P(WholeLayer, OneExpertMayGetEveryTokenAndTheIdleOnesGetExactZeros) {
  Problem problem({.top_k = 1, .hidden = 40, .intermediate = 40, .tokens = kRowBlock + 35});
  problem.expert_ids.assign(problem.expert_ids.size(), 1);
  const Results got = run_layer(tier(), problem, on(3, 1));
  EXPECT_EQ(mismatches(got, reference(problem)), "");
  for (const Projection projection : kProjections) {
    for (const char factor : {'a', 'b'}) {
      const Values& gradient = got.at(gradient_name(projection, factor));
      const Index each = std::ssize(gradient) / 3;
      EXPECT_EQ(Values(gradient.begin(), gradient.begin() + each), Values(each));
      EXPECT_EQ(Values(gradient.end() - each, gradient.end()), Values(each));
    }
  }
}

TEST_P(WholeLayer, AbsentSlotsContributeNothing) {
  Problem problem({.tokens = 40});
  for (const Index slot : {0, 1, 4, 9, 20, 21, 79})
    problem.expert_ids[slot] = slot % 2 == 0 ? -1 : problem.spec.experts;
  EXPECT_EQ(faults(problem), "");
  problem.expert_ids.assign(problem.expert_ids.size(), -1);
  EXPECT_EQ(faults(problem), "");
}

TEST_P(WholeLayer, EachProjectionHasItsOwnRank) {
  EXPECT_EQ(faults({.experts = 8, .tokens = 60, .ranks = {1, 2, 3}}), "");
  EXPECT_EQ(faults({.ranks = {17, 33, 64}}), "");
  EXPECT_EQ(faults({.experts = 2, .hidden = 40, .intermediate = 40, .tokens = 16, .ranks = {256, 65, kMaxRank}}), "");
}

TEST_P(WholeLayer, EachAdapterIsOptional) {
  EXPECT_EQ(faults({.ranks = {0, 0, 0}}), "");
  EXPECT_EQ(faults({.ranks = {8, 0, 0}}), "");
  EXPECT_EQ(faults({.ranks = {0, 8, 0}}), "");
  EXPECT_EQ(faults({.ranks = {0, 0, 8}}), "");
}

TEST_P(WholeLayer, GateAndUpMayShareAnA) {
  EXPECT_EQ(faults({.ranks = {20, 20, 8}, .shared_a = true}), "");
  EXPECT_EQ(faults({.shared_a = true, .dropout = 0.25F}), "");
}

TEST_P(WholeLayer, AdapterStridesDoNotChangeTheBits) {
  const Problem problem({.experts = 18, .hidden = 35, .intermediate = 20, .ranks = {5, 18, 8}});
  for (const DType type : {DType::kBf16, DType::kF32}) {
    const Results dense = run_layer(tier(), problem, {.result_type = type, .adapter_type = type});
    EXPECT_EQ(mismatches(dense, reference(problem)), "");
    for (const Layout layout : {Layout::kPadded, Layout::kTransposed, Layout::kExpertFastest}) {
      const Call call{.result_type = type, .adapter_type = type, .adapter_layout = layout};
      EXPECT_EQ(mismatches(run_layer(tier(), problem, call), dense, 0), "") << static_cast<int>(layout);
    }
  }
}

TEST_P(WholeLayer, EveryActivationWorksWithAndWithoutBiases) {
  for (const Kind kind :
       {Kind::kSilu, Kind::kGeluTanh, Kind::kClampedSilu, Kind::kClampedSwish, Kind::kRelu2, Kind::kSoftcapped}) {
    for (const bool has_bias : {false, true}) {
      Problem problem({.tokens = 40, .activation = {kind, 1.7F, 1.702F}, .has_bias = has_bias});
      remove_slots_at_the_clamp(problem);
      EXPECT_EQ(faults(problem, on(1, 2)), "") << static_cast<int>(kind) << " " << has_bias;
    }
  }
}

TEST_P(WholeLayer, DropoutMasksForwardAndBackwardAlike) {
  EXPECT_EQ(faults({.dropout = 0.3F}, on(2, 2)), "");
  EXPECT_EQ(faults({.experts = 1, .hidden = 581, .intermediate = 30, .tokens = 12, .dropout = 0.5F, .seed = 2}), "");
}

TEST_P(WholeLayer, EachRuleGivesItsOwnGradients) {
  const Results exact = reference(Problem({.has_bias = true}));
  for (const Rule rule : {Rule::kSkip, Rule::kContract}) {
    const Results got = run_layer(tier(), Problem({.has_bias = true, .rule = rule}), on(2, 2));
    EXPECT_EQ(mismatches(got, reference(Problem({.has_bias = true, .rule = rule}))), "");
    EXPECT_GT(relative_error(got.at("grad_x"), exact.at("grad_x")), 0.1);
  }
}

TEST_P(WholeLayer, AnyPoolCountWorks) {
  const Problem problem({.hidden = 40, .intermediate = 7 * kPanel - 9, .tokens = 16, .has_bias = true});
  const Results wanted = reference(problem);
  for (const int pools : {2, 3, 5, 8})
    EXPECT_EQ(mismatches(run_layer(tier(), problem, on(3, pools)), wanted), "") << pools;
}

// On three pools, experts 1 and 2 have enough rows to be joined, 3 has them only going forward, and 0 has too few.
TEST_P(WholeLayer, ExpertsWithOneResultAndWithOneForEachPoolMayShareTokens) {
  Problem problem(
      {.experts = 4, .hidden = 70, .intermediate = 3 * kPanel - 9, .tokens = 110, .has_bias = true, .dropout = 0.1F});
  for (Index slot = 0; slot < std::ssize(problem.expert_ids); ++slot)
    problem.expert_ids[slot] = slot < 10 ? 0 : slot < 80 ? 2 + slot % 2 : 1 + slot % 2;
  Call call = on(1, 3);
  call.result_type = call.adapter_type = DType::kF32;
  start_profile();
  const Results alone = run_layer(tier(), problem, call);
  const Profile profile = stop_profile();
  EXPECT_EQ(mismatches(alone, reference(problem)), "");
  for (const char* stage : {"forward.down", "backward.gate_up"}) EXPECT_EQ(profile.stages.at(stage).calls, 2);
  call.placement.threads = 7;
  EXPECT_EQ(mismatches(run_layer(tier(), problem, call), alone, 0), "");
}

TEST_P(WholeLayer, TheThreadCountDoesNotChangeTheBits) {
  // Large enough that the threads split an expert's rows, each count at other places.
  const Problem problem({.experts = 1, .top_k = 1, .hidden = 200, .intermediate = 130, .tokens = 101, .dropout = 0.1F});
  const auto run = [&](int threads, int pools) {
    Call call = on(threads, pools);
    call.result_type = call.adapter_type = DType::kF32;
    return run_layer(tier(), problem, call);
  };
  for (const int pools : {1, 2}) {
    const Results alone = run(1, pools);
    for (const int threads : {2, 7}) EXPECT_EQ(mismatches(run(threads, pools), alone, 0), "") << threads;
  }
}

TEST_P(WholeLayer, DeepProductsInGroupsOfPanelsDoNotChangeTheBits) {
  const Index intermediate = 1100;
  const Problem problem(
      {.experts = 1, .top_k = 1, .hidden = 70, .intermediate = intermediate, .tokens = kRowBlock, .has_bias = true});
  const auto run = [&](int threads) {
    Call call = on(threads, 1);
    call.result_type = call.adapter_type = DType::kF32;
    return run_layer(tier(), problem, call);
  };
  const Results whole = run(1);
  EXPECT_EQ(mismatches(whole, reference(problem)), "");
  EXPECT_EQ(mismatches(run(4), whole, 0), "");
}

TEST_P(WholeLayer, WavesDoNotChangeTheBits) {
  const Problem problem = problem_of_several_waves();
  Call call = on(3, 2);
  call.result_type = call.adapter_type = DType::kF32;
  const Results in_one = run_layer(tier(), problem, call);
  EXPECT_EQ(mismatches(in_one, reference(problem)), "");
  call.scratch_budget = 0;
  start_profile();
  EXPECT_EQ(mismatches(run_layer(tier(), problem, call), in_one, 0), "");
  EXPECT_GE(stop_profile().stages.at("forward.down").calls, 4);
}

TEST_P(WholeLayer, AForwardThatSavesNothingGivesTheSameBits) {
  const Problem problem({});
  EXPECT_EQ(run_layer(tier(), problem, {.forward_only = true}).at("output"), run_layer(tier(), problem).at("output"));
}

TEST_P(WholeLayer, NanLeftInScratchNeverShows) {
  for (const float dropout : {0.0F, 0.2F}) {
    const Problem problem({.hidden = 67, .intermediate = 75, .ranks = {3, 17, 5}, .dropout = dropout});
    Layer layer(layer_config(problem, on(1, 2)), &tier());
    store_weights(layer, problem);
    fill_scratch_with_nan(layer.weights().runtime());
    EXPECT_EQ(mismatches(run_layer(layer, problem), reference(problem)), "");
  }
}

TEST_P(WholeLayer, ANanReachesOnlyItsTokenAndThatTokensExperts) {
  Problem problem({});
  problem.expert_ids[0] = problem.expert_ids[1] = 0;
  const Results clean = run_layer(tier(), problem);
  problem.x[5] = NAN;
  for (const auto& [name, values] : run_layer(tier(), problem)) {
    const bool of_tokens = name == "output" || name == "grad_x" || name == "grad_routing_weights";
    const Index reached = std::ssize(values) / (of_tokens ? problem.spec.tokens : problem.spec.experts);
    EXPECT_TRUE(std::isnan(values[0])) << name;
    EXPECT_TRUE(std::equal(values.begin() + reached, values.end(), clean.at(name).begin() + reached)) << name;
  }
}

TEST_P(WholeLayer, RandomCombinationsOfEveryOptionMeetTheContract) {
  for (std::uint64_t seed = 100; seed < 112; ++seed) {
    Random random(seed);
    const auto rank = [&] { return random.below(5) == 0 ? 0 : 4 + random.below(36); };
    Spec spec{.experts = 1 + random.below(5),
              .top_k = 1 + random.below(3),
              .hidden = 20 + random.below(130),
              .intermediate = 20 + random.below(130),
              .tokens = 24 + random.below(20),
              .ranks = {rank(), rank(), rank()},
              .activation = {static_cast<Kind>(random.below(5)), 2.1F, 1.3F},
              .has_bias = random.below(2) == 0,
              .dropout = random.below(2) == 0 ? 0 : 0.2F,
              .rule = static_cast<Rule>(random.below(3)),
              .seed = seed};
    spec.shared_a = spec.activation.has_gate() && spec.ranks[kGate] > 0 && random.below(3) == 0;
    if (spec.shared_a) spec.ranks[kUp] = spec.ranks[kGate];
    Problem problem(spec);
    remove_slots_at_the_clamp(problem);
    const int threads = 1 + static_cast<int>(random.below(4));
    Call call = on(threads, 1 + static_cast<int>(random.below(3)));
    call.adapter_layout = static_cast<Layout>(random.below(4));
    call.adapter_type = random.below(2) == 0 ? DType::kBf16 : DType::kF32;
    EXPECT_EQ(faults(problem, call), "") << "seed " << seed;
  }
}

// Where an outlier channel's weights are as much smaller, the other channels still count.
TEST_P(WholeLayer, ChannelsFarAboveTheRestCostNoAccuracy) {
  constexpr Index kHidden = 320;
  for (const double factor : {128, 8192}) {
    for (const bool offset_by_weights : {false, true}) {
      Problem problem({.experts = 2, .hidden = kHidden, .intermediate = 128, .tokens = 40, .ranks = {16, 16, 16}});
      const auto scale_channels = [](Values& values, double by) {
        for (Index i = 0; i < std::ssize(values); ++i) values[i] *= i % kHidden % 97 == 5 ? by : 1;
      };
      scale_channels(problem.x, factor);
      scale_channels(problem.grad_output, factor);
      for (const Projection projection : {kGate, kUp}) {
        scale_channels(problem.weights[projection], offset_by_weights ? 1 / factor : 1);
        scale_channels(problem.a[projection], offset_by_weights ? 1 / factor : 1);
      }
      Call call;
      call.result_type = call.adapter_type = DType::kF32;
      EXPECT_EQ(mismatches(run_layer(tier(), problem, call), reference(problem), 0.005), "")
          << factor << " " << offset_by_weights;
    }
  }
}

TEST_P(WholeLayer, PlainWeightsAreReadWhereTheyLieAtEveryCall) {
  for (const auto& [hidden, intermediate] : {std::pair<Index, Index>{67, 151}, {128, 192}}) {
    Problem problem({.hidden = hidden, .intermediate = intermediate});
    LayerConfig config = layer_config(problem, on(2, 2));
    config.plain = true;
    Layer layer(config, &tier());
    EXPECT_THROW(run_layer(layer, problem), std::runtime_error);
    std::array<Tensor, 3> stacks;
    for (const Projection projection : kProjections) {
      const std::vector<Index> shape{problem.spec.experts, problem.shape().out(projection),
                                     problem.shape().in(projection)};
      stacks[projection] = Tensor(DType::kBf16, shape, problem.weights[projection], Layout::kPadded);
      layer.weights().borrow(projection, stacks[projection].view());
    }
    EXPECT_EQ(mismatches(run_layer(layer, problem), reference(problem)), "") << hidden;
    problem.weights[kUp][0] = 4;
    *stacks[kUp].as<Bf16>() = to_bf16(4);
    EXPECT_EQ(mismatches(run_layer(layer, problem), reference(problem)), "") << hidden;
    const Tensor unpacked(DType::kBf16, {intermediate, hidden});
    EXPECT_EQ(layer.weights().bytes(), 0);
    EXPECT_THROW(layer.weights().store(0, kUp, unpacked.view()), std::invalid_argument);
  }
}

KT_FOR_EVERY_TIER(WholeLayer);

}  // namespace
}  // namespace kt::test
