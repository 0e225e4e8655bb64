#include "kernels/vector/int8.h"

#include "kernels/portable/tier.h"

namespace kt {
namespace {

struct Portable {
  using Sum = vector::Words<4>;
  static constexpr bool kVnni = false;
  static constexpr int kLanes = 4;
  static constexpr int kRows = 3;
  static constexpr int kVectors = 2;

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

constinit const Int8Kernels kPortableInt8Kernels = vector::make_int8_table<Portable>();

}  // namespace kt
