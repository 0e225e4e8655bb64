#include "kernels/vector/table.h"

#include "kernels/portable/tier.h"
#include "kernels/vector/int8.h"

namespace kt {
namespace {

// The 128-bit vectors of any baseline: 32 registers on Arm, and 16, without FMA, on x86.
#ifdef __aarch64__
using Portable = vector::Shape<4, 5, 4>;
#else
using Portable = vector::Shape<4, 5, 2>;
#endif

struct PortableInt8 : vector::Shape<4, 3, 2> {
  static constexpr bool kVnni = false;

  // Two products fit in 16 bits, since a row has no code of -128.
  KT_INLINE static void dot(int /*number*/, Sum& sum, Sum weights, Sum a) {
    using vector::bits;
    const auto high_bytes = [](Sum words) KT_LAMBDA { return bits<vector::SignedShorts<8>>(words) >> 8; };
    const auto high_halves = [](Sum words) KT_LAMBDA { return bits<Sum>(bits<vector::Ints<4>>(words) >> 16); };
    const auto pairs = bits<Sum>(high_bytes(weights) * high_bytes(a) + high_bytes(weights << 8) * high_bytes(a << 8));
    sum += high_halves(pairs) + high_halves(pairs << 16);
  }
};

}  // namespace

constinit const Kernels kPortableKernels = vector::make_table<Portable>("portable");
constinit const Int8Kernels kPortableInt8Kernels = vector::make_int8_table<PortableInt8>();

}  // namespace kt
