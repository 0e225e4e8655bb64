// Chooses each term's method, and its block sizes from the tier's tuning.
#pragma once

#include <variant>

#include "gemm/methods/fed.h"
#include "gemm/methods/fused.h"
#include "gemm/methods/in_place.h"
#include "gemm/methods/in_registers.h"
#include "gemm/methods/int16.h"
#include "gemm/methods/int8.h"
#include "gemm/methods/pipelined.h"

namespace kt {

// A term takes the first that suits it. A tier chooses among them by the kernels that it puts in its table.
using Method = std::variant<methods::InRegisters, methods::Int8, methods::Int16, methods::InPlace, methods::Fed,
                            methods::Pipelined, methods::Fused, methods::Packed>;

struct Plan {
  Method method;
  LeftForm left = LeftForm::kOperand;
  Index step = 0;   // the depth of one call of the micro-kernel
  Index block = 0;  // the depth that is prefetched at once, and of A that is packed at once; a multiple of `step`
};

Plan plan_term(const Kernels& kernels, const Product& product, const Term& term);

// The panels that go through one block of the depth before any takes the next.
Index plan_group(const Kernels& kernels, const Product& product);

}  // namespace kt
