#include "kernels/vector/table.h"

#include "kernels/avx512_bf16/tier.h"

namespace kt {
namespace {

// Zen 4 and later, and Cooper Lake: 24 sums, four pairs of weights and a broadcast.
struct Avx512Bf16 : vector::Shape<16, 6, 4> {
  using Operand = Bf16;

  template <class Sum>
  KT_INLINE static void dot(int number, Sum& sum, vector::Words<16> a, vector::Words<16> b) {
    KT_PINNED("vdpbf16ps")
  }
};

}  // namespace

constinit const Kernels kAvx512Bf16Kernels = vector::make_table<Avx512Bf16>("avx512_bf16");

}  // namespace kt
