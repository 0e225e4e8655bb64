#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "kernels/table.h"

namespace kt::test {

// The tiers of this CPU, with each kind of product that it has, and stand-ins for those that it lacks.
std::vector<const Kernels*> tiers_under_test();

// One of those, as it would be on a CPU with these caches.
Kernels with_caches(const Kernels& tier, Cache l1, Cache l2);

// The tiers with 8-bit products, one for each table of them. Those that are emulated have that word in their name.
std::vector<const Kernels*> int8_tiers_under_test();

// The AMX tier under the emulator, on x86. Null on a CPU that has AMX, or lacks AVX2.
const Kernels* emulated_amx();

class TierTest : public testing::TestWithParam<const Kernels*> {
 protected:
  static const Kernels& tier() { return *GetParam(); }
};

}  // namespace kt::test

#define KT_FOR_TIERS(Suite, tiers)                            \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(tiers), \
                           [](const auto& tier) { return std::string(tier.param->name); })
#define KT_FOR_EVERY_TIER(Suite) KT_FOR_TIERS(Suite, ::kt::test::tiers_under_test())
