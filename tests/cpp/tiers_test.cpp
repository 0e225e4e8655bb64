// Choosing a tier, and the check at first use.
#include "kernels/tiers.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <list>

#include "base/error.h"
#include "base/process.h"
#include "kernels/dense.h"
#include "kernels/int8.h"
#include "kernels/portable/tier.h"
#include "kernels/scan.h"
#include "support/tiers.h"

namespace kt::test {
namespace {

using FirstUseCheck = TierTest;

TEST_P(FirstUseCheck, Passes) { EXPECT_STREQ(first_faulty_kernel(tier()), nullptr); }

KT_FOR_EVERY_TIER(FirstUseCheck);

void do_nothing() {}

// It walks the table's bytes, so a kernel that is added without a trial fails here.
TEST(FirstUseCheckOfABrokenTier, NoticesAnyKernelThatDoesNothing) {
  for (std::size_t at = offsetof(Kernels, multiply); at < offsetof(Kernels, peak); at += sizeof(void (*)())) {
    if (at == offsetof(Kernels, passes)) continue;
    Kernels broken = kPortableKernels;
    const auto idle = do_nothing;
    std::memcpy(reinterpret_cast<char*>(&broken) + at, static_cast<const void*>(&idle), sizeof(idle));
    EXPECT_STRNE(first_faulty_kernel(broken), nullptr) << "the entry at byte " << at;
  }
}

TEST(FirstUseCheckOfABrokenTier, NoticesAnyDenseKernelThatDoesNothing) {
  for (std::size_t at = 0; at < offsetof(DenseKernels, scan); at += sizeof(void (*)())) {
    DenseKernels dense = *kPortableKernels.dense;
    if (at == offsetof(DenseKernels, score)) {
      dense.score = [](const Scoring&) { return Score{}; };
    } else {
      const auto idle = do_nothing;
      std::memcpy(reinterpret_cast<char*>(&dense) + at, static_cast<const void*>(&idle), sizeof(idle));
    }
    Kernels broken = kPortableKernels;
    broken.dense = &dense;
    EXPECT_STRNE(first_faulty_kernel(broken), nullptr) << "the entry at byte " << at;
  }
}

TEST(FirstUseCheckOfABrokenTier, NoticesAnyKernelOfTheScanThatDoesNothing) {
  for (std::size_t at = 0; at < sizeof(scan::Algebra); at += sizeof(void (*)())) {
    scan::Algebra algebra = *kPortableKernels.dense->scan;
    if (at == offsetof(scan::Algebra, dot)) {
      algebra.dot = [](const scan::Block&, const scan::Block&) { return 0.0F; };
    } else {
      const auto idle = do_nothing;
      std::memcpy(reinterpret_cast<char*>(&algebra) + at, static_cast<const void*>(&idle), sizeof(idle));
    }
    DenseKernels dense = *kPortableKernels.dense;
    dense.scan = &algebra;
    Kernels broken = kPortableKernels;
    broken.dense = &dense;
    EXPECT_STREQ(first_faulty_kernel(broken), "scan") << "the entry at byte " << at;
  }
}

TEST(FirstUseCheckOfABrokenTier, NoticesOneWrongElement) {
  Kernels broken = kPortableKernels;
  broken.multiply = [](const PanelProduct& product, Prefetcher& prefetcher) {
    kPortableKernels.multiply(product, prefetcher);
    if (product.rows > 32) product.c.row<float>(product.rows - 1)[product.width - 1] += 0.001F;
  };
  EXPECT_STREQ(first_faulty_kernel(broken), "multiply");

  broken = kPortableKernels;
  broken.activate = [](const Activation& activation, const ActivationForward& io) {
    kPortableKernels.activate(activation, io);
    if (!activation.has_gate()) io.hidden.row<float>(0)[7] = NAN;
  };
  EXPECT_STREQ(first_faulty_kernel(broken), "activate");
}

TEST(FirstUseCheckOfABrokenTier, NoticesIntegerProductsThatAddNothing) {
  const Int16Kernels idle{[](Rows, Index, Index, Int16Row*) {},
                          [](const PanelProduct&, const Int16Row*, std::uint8_t*, Prefetcher&) {}, nullptr, nullptr,
                          nullptr};
  Kernels broken = kPortableKernels;
  broken.int16 = &idle;
  EXPECT_STREQ(first_faulty_kernel(broken), "int16");
}

TEST(FirstUseCheckOfABrokenTier, NoticesTransposedIntegerProductsThatAddNothing) {
  for (const Kernels* tier : tiers_under_test()) {
    if (tier->int16 == nullptr) continue;
    Int16Kernels idle = *tier->int16;
    idle.multiply_transposed = [](const PanelProduct&, const Int16Row*, const Blocks&, std::uint8_t*, Prefetcher&) {};
    Kernels broken = *tier;
    broken.int16 = &idle;
    EXPECT_STREQ(first_faulty_kernel(broken), "int16 transposed") << tier->name;
  }
}

TEST(FirstUseCheckOfABrokenTier, NoticesEightBitProductsWithTheWrongSignOrNoResult) {
  Int8Kernels int8 = kPortableInt8Kernels;
  Kernels broken = kPortableKernels;
  broken.int8 = &int8;
  int8.unsigned_weights = true;
  EXPECT_STREQ(first_faulty_kernel(broken), "int8");
  int8 = kPortableInt8Kernels;
  int8.multiply = [](const Int8Kernels&, const PanelProduct&, const Int8Operands&, Prefetcher&) {};
  EXPECT_STREQ(first_faulty_kernel(broken), "int8");
}

class ChoosingATier : public testing::Test {
 protected:
  void SetUp() override {
    warnings.clear();
    set_warning_handler([](const std::string& message) { warnings += message + "\n"; });
  }
  void TearDown() override { set_warning_handler(nullptr); }

  // Verdicts and warnings last as long as the process, so each table gets an address and a name of its own.
  static Kernels& new_tier() {
    static std::list<std::pair<std::string, Kernels>> tiers;
    auto& [name, kernels] = tiers.emplace_back(concat("tier", tiers.size()), kPortableKernels);
    kernels.name = name.c_str();
    return kernels;
  }

  static Kernels& new_faulty_tier() {
    Kernels& kernels = new_tier();
    kernels.pack_rows = kernels.pack_columns;
    return kernels;
  }

  static std::string error_of(const std::vector<const Kernels*>& offered, const char* name) {
    try {
      return concat("none: got ", choose_tier(offered, name).name);
    } catch (const std::invalid_argument& error) {
      return error.what();
    }
  }

  static inline std::string warnings;
};

bool has(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }

TEST_F(ChoosingATier, TakesTheFirstThatWorksAndChecksItOnce) {
  static int checks;
  checks = 0;
  Kernels& first = new_tier();
  first.enter = [](ThreadState&) { ++checks; };
  const std::vector<const Kernels*> offered{&first, &new_faulty_tier(), &kPortableKernels};
  EXPECT_EQ(&choose_tier(offered), &first);
  EXPECT_EQ(&choose_tier(offered), &first);
  EXPECT_EQ(checks, 1);
  EXPECT_EQ(warnings, "");
}

TEST_F(ChoosingATier, PassesOverAFaultyTierWithOneWarning) {
  const std::vector<const Kernels*> offered{&new_faulty_tier(), &new_tier(), &kPortableKernels};
  EXPECT_EQ(&choose_tier(offered), offered[1]);
  EXPECT_EQ(&choose_tier(offered), offered[1]);
  EXPECT_TRUE(has(warnings, offered[0]->name) && has(warnings, "pack_rows")) << warnings;
  EXPECT_EQ(std::count(warnings.begin(), warnings.end(), '\n'), 1);
}

TEST_F(ChoosingATier, NeverCallsIntoATierThatTheSystemRefuses) {
  Kernels& locked = new_tier();
  locked.unlock = [] { return "not today"; };
  locked.enter = [](ThreadState&) { ADD_FAILURE() << "an illegal instruction"; };
  const std::vector<const Kernels*> offered{&locked, &kPortableKernels};
  EXPECT_EQ(&choose_tier(offered), &kPortableKernels);
  EXPECT_PRED2(has, warnings, "not today");
  EXPECT_PRED2(has, error_of(offered, locked.name), "not today");
}

TEST_F(ChoosingATier, AsksTheSystemOnlyForTheTierThatIsWanted) {
  Kernels& unwanted = new_tier();
  unwanted.unlock = [] { return (ADD_FAILURE(), "asked"); };
  EXPECT_EQ(&choose_tier(std::vector<const Kernels*>{&unwanted, &kPortableKernels}, "portable"), &kPortableKernels);
}

TEST_F(ChoosingATier, AForcedTierThatIsFaultyOrMissingIsAnError) {
  const std::vector<const Kernels*> offered{&new_faulty_tier(), &kPortableKernels};
  EXPECT_PRED2(has, error_of(offered, offered[0]->name), "pack_rows");
  EXPECT_PRED2(has, error_of(offered, "avx9"), "no tier \"avx9\"");
  EXPECT_EQ(warnings, "");
}

TEST_F(ChoosingATier, EveryAvailableTierCanBeForced) {
  const Kernels* before = &active_tier();
  for (const Kernels* tier : available_tiers()) {
    force_tier(tier->name);
    EXPECT_EQ(&active_tier(), tier);
  }
  force_tier("");
  EXPECT_EQ(&active_tier(), before);
}

// For runs on an emulated CPU, which would pass just as well if the tier in question were never reached.
TEST_F(ChoosingATier, TheDefaultIsTheExpectedTier) {
  const char* expected = std::getenv("KT_EXPECT_ISA");  // NOLINT(concurrency-mt-unsafe)
  EXPECT_STREQ(tier_named("").name, expected != nullptr ? expected : available_tiers().front()->name);
}

}  // namespace
}  // namespace kt::test
