#pragma once

#include <string_view>
#include <vector>

#include "kernels/table.h"

namespace kt {

// The tiers that this machine can run, the fastest first.
std::vector<const Kernels*> available_tiers();

// Throws if the name is unknown or the machine lacks the tier.
const Kernels& tier_named(std::string_view name);

// The tier that new layers get: the forced one, else KT_ISA's, else the fastest.
const Kernels& active_tier();

// An empty name returns to the default.
void force_tier(std::string_view name);

}  // namespace kt
