#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "kernels/table.h"

namespace kt {

// The tiers that this machine can run, the fastest first. KT_PRODUCTS=float leaves out their integer products.
std::vector<const Kernels*> available_tiers();

// The tier that new layers get: the forced one, else KT_ISA's, else the fastest that works.
//
// With `int8`, or with KT_PRODUCTS=int8, it has 8-bit products, and warns once if they do not pay.
const Kernels& active_tier(bool int8 = false);

// Whether the active tier has an instruction for 8-bit products.
bool int8_pays();

// Throws as `choose_tier` does.
const Kernels& tier_named(std::string_view name);

// "int8", "int16", "bf16" or "fp32": what the tier multiplies most weights in.
const char* products_of(const Kernels& tier);

// An empty name returns to the default.
void force_tier(std::string_view name);

// Runs every kernel that computes a result on a few small inputs, and compares with the portable tier. Returns the name
// of the first that differs, or null. It guards against a compiler, a CPU or a hypervisor that the tests never saw.
const char* first_faulty_kernel(const Kernels& kernels);

// A tier works if the system unlocks it and it agrees with the portable tier, which is checked once in a process.
// Without a name this takes the first of `offered` that works, and warns of each that it passes over. A named tier
// that is missing or does not work is an error.
const Kernels& choose_tier(std::span<const Kernels* const> offered, std::string_view name = {});

}  // namespace kt
