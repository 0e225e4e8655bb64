// What is particular to the AMX tier. Its results are held by the suites that run on every tier.
#include "kernels/amx/tier.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "amx/emulator.h"
#include "amx/mutants.h"
#include "kernels/amx/instructions.h"
#include "kernels/portable/tier.h"
#include "kernels/tiers.h"
#include "runtime/cpu.h"
#include "support/reference.h"
#include "support/tiers.h"

namespace kt::test {
namespace {

TEST(AmxDetection, NeedsEveryRegisterToAgree) {
  // Sapphire Rapids, under Linux.
  const AmxReport whole{
      .features = 0x3c00000, .saved_state = 0x602e7, .last_palette = 1, .tiles_and_bytes = 0x80040, .rows = 16};
  const auto offers_after = [&](void (*change)(AmxReport&)) {
    AmxReport report = whole;
    change(report);
    return offers_amx(report);
  };
  EXPECT_TRUE(offers_amx(whole));
  EXPECT_FALSE(offers_after([](AmxReport& r) { r.features ^= 1U << 22; }));
  EXPECT_FALSE(offers_after([](AmxReport& r) { r.features ^= 1U << 24; }));
  EXPECT_FALSE(offers_after([](AmxReport& r) { r.saved_state ^= 1U << 17; }));
  EXPECT_FALSE(offers_after([](AmxReport& r) { r.saved_state ^= 1U << 18; }));
  EXPECT_FALSE(offers_after([](AmxReport& r) { r.last_palette = 0; }));
  EXPECT_FALSE(offers_after([](AmxReport& r) { r.tiles_and_bytes = 0; }));
  EXPECT_FALSE(offers_after([](AmxReport& r) { r.rows = 0; }));
}

TEST(AmxDetection, TheSystemsRefusalLeadsToTheNextTier) {
  if (!amx_is_emulated()) GTEST_SKIP() << "this system has AMX";
  static const Kernels amx = with_amx(kAvx512Bf16Kernels);
  EXPECT_STRNE(request_amx(), nullptr);
  EXPECT_EQ(&choose_tier(std::vector{&amx, &kPortableKernels}), &kPortableKernels);
}

// On the hardware where there is some.
class AmxTier : public testing::Test {
 protected:
  void SetUp() override {
    tier = this_cpu().amx && request_amx() == nullptr ? &tier_named("amx") : emulated_amx();
    if (tier == nullptr) GTEST_SKIP() << "AMX is neither usable nor emulated";
  }

  const Kernels* tier = nullptr;
};

TEST_F(AmxTier, LeavesTheCallersTileConfigurationAsItWas) {
  const amx::Config none{};
  const amx::Config own{.palette = 1, .start_row = 0, .reserved = {}, .row_bytes = {8, 64}, .rows = {3, 16}};
  const Problem problem({.tokens = 20});
  for (const amx::Config* before : {&own, &none}) {
    amx::load_config(*before);
    EXPECT_EQ(mismatches(run_layer(*tier, problem), reference(problem)), "");
    amx::Config after{};
    amx::store_config(after);
    EXPECT_EQ(std::memcmp(&after, before, sizeof(after)), 0);
  }
}

TEST_F(AmxTier, EveryDeliberateBreakFailsTheLayerSuitesComparison) {
  Problem problem({.experts = 2, .tokens = 22});
  for (Index slot = 0; slot < 44; ++slot) problem.expert_ids[slot] = slot < 5 ? 0 : 1;
  const Results wanted = reference(problem);
  // NOLINTNEXTLINE(bugprone-exception-escape): an exception is one more way to fail
  const auto run_and_exit = [&](Kernels (*make)(const Kernels&)) noexcept {
    std::_Exit(mismatches(run_layer(make(*tier), problem), wanted).empty() ? 0 : 1);
  };
  EXPECT_EXIT(run_and_exit(with_amx), testing::ExitedWithCode(0), "");
  for (const auto& [name, make] : kMutants) EXPECT_DEATH(run_and_exit(make), "") << name;
}

class AmxCounts : public testing::TestWithParam<Index> {
 protected:
  void SetUp() override {
    if (emulated_amx() == nullptr) GTEST_SKIP() << "only the emulator counts";
  }
};

// One expert of Qwen3-30B-A3B, forward and backward.
TEST_P(AmxCounts, NearlyAllMultiplyAddsRunOnTilesWithFewLoads) {
  constexpr Index kHidden = 2048;
  constexpr Index kIntermediate = 768;
  constexpr Index kRank = 16;
  const Index rows = GetParam();
  const Index in_products = rows * 3 * (2 * kHidden * kIntermediate + 3 * kRank * (kHidden + kIntermediate));

  // Generous counts for the vector kernels that do arithmetic.
  static Index on_vectors;
  on_vectors = 0;
  Kernels counting = *emulated_amx();
  counting.activate = [](const Activation& activation, const ActivationForward& io) {
    on_vectors += 16 * io.rows * kPanel;
    emulated_amx()->activate(activation, io);
  };
  counting.activate_backward = [](const Activation& activation, const ActivationBackward& io) {
    on_vectors += 24 * io.rows * kPanel;
    emulated_amx()->activate_backward(activation, io);
  };
  counting.sum_rows = [](const float* const* terms, const float* weights, Index count, Index columns, Rows to) {
    on_vectors += count * columns;
    emulated_amx()->sum_rows(terms, weights, count, columns, to);
  };

  take_tile_counts();
  run_layer(counting, Problem({1, 1, kHidden, kIntermediate, rows, {kRank, kRank, kRank}}));
  const TileCounts counts = take_tile_counts();
  const auto ratio = [](Index a, Index b) { return static_cast<double>(a) / static_cast<double>(b); };
  const double on_tiles = ratio(std::min(counts.multiply_adds, in_products), in_products + on_vectors);
  std::printf("%3ld rows: %ld products, %.3f loads each, %ld configurations, %.2f%% on tiles, %.1f%% padding\n", rows,
              counts.products, ratio(counts.loads, counts.products), counts.configurations, 100 * on_tiles,
              100 - 100 * ratio(in_products, counts.multiply_adds));
  EXPECT_GE(on_tiles, 0.95);
  EXPECT_LE(ratio(counts.loads, counts.products), 1.25);
  EXPECT_LE(ratio(counts.multiply_adds, in_products), 1.05);
}

INSTANTIATE_TEST_SUITE_P(, AmxCounts, testing::Values(32, 128));

TEST_F(AmxTier, PeakReportsTheFlopsThatItDoes) {
  if (!amx_is_emulated()) GTEST_SKIP() << "only the emulator counts";
  take_tile_counts();
  const Index flops = tier->peak();
  EXPECT_EQ(flops, 2 * take_tile_counts().multiply_adds);
}

}  // namespace
}  // namespace kt::test
