#include "wide/tables.h"

#ifdef __x86_64__

#include "kernels/vector/int8.h"

namespace kt::test {
namespace {

struct WideVnni : vector::Shape<16, 6, 4> {
  static constexpr bool kVnni = true;

  [[gnu::noinline]] static void dot(int /*number*/, Sum& sum, Sum weights, Sum a) {
    for (int shift = 0; shift < 32; shift += 8)
      sum += (weights << shift >> 24) * vector::bits<Sum>(vector::bits<vector::Ints<kLanes>>(a << shift) >> 24);
  }
};

}  // namespace

constinit const Int8Kernels kWideInt8Kernels = vector::make_int8_table<WideVnni>();

}  // namespace kt::test

#endif
