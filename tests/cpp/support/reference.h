// The layer's formula in float64, one slot at a time. It shares no code with the core.
#pragma once

#include "support/problem.h"

namespace kt::test {

Results reference(const Problem& problem);

// The activation itself. Its derivatives are taken numerically.
double activated(const Activation& activation, double gate, double up);
double activated_by_gate(const Activation& activation, double gate, double up);
double activated_by_up(const Activation& activation, double gate, double up);

// The dropout mask's definition.
std::uint32_t dropout_hash(std::uint32_t row_key, Index column);

// Marks as absent the slots with a pre-activation so near a clamp that rounding decides whether it has a gradient.
void remove_slots_at_the_clamp(Problem& problem);

}  // namespace kt::test
