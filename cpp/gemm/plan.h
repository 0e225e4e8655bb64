// Every choice of kernel and of block size.
#pragma once

#include "gemm/product.h"

namespace kt {

// How a step's panel of B reaches the micro-kernel.
enum class Method : std::uint8_t {
  kInPlace,      // it is a panel as it lies
  kPacked,       // it is packed into scratch first
  kPipelined,    // it was packed during the step before
  kFused,        // the micro-kernel packs it, a few blocks at a time
  kFed,          // the micro-kernel asks for it, a piece at a time
  kInRegisters,  // codes are decoded as they are multiplied
  kInt16,        // in place or packed, and then converted to integers
  kInt8,         // its codes are multiplied as 8-bit integers
};

inline bool takes_integers(Method method) { return method == Method::kInt16 || method == Method::kInt8; }

struct Plan {
  Method method = Method::kPacked;
  Index step = 0;   // the depth of one call of the micro-kernel
  Index block = 0;  // the depth that is prefetched at once, and of A that is packed at once; a multiple of `step`
};

Index output_count(const Product& product);

// The method and the step decide the order of summation, so they depend on `Product::all_rows` and not on its rows.
Plan plan_term(const Kernels& kernels, const Product& product, const Term& term);

// The panels that go through one block of the depth before any takes the next.
Index plan_group(const Kernels& kernels, const Product& product);

}  // namespace kt
