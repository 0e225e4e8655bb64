#include "wide/tables.h"

#ifdef __x86_64__

#include "kernels/vector/int8.h"

namespace kt::test {
namespace {

struct WideVnni {
  using Sum = vector::Words<16>;
  static constexpr bool kVnni = true;
  static constexpr int kLanes = 16;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 4;

  [[gnu::noinline]] static void dot(int /*number*/, Sum& sum, Sum weights, Sum a) {
    for (int shift = 0; shift < 32; shift += 8)
      sum += (weights << shift >> 24) * vector::bits<Sum>(vector::bits<vector::Ints<kLanes>>(a << shift) >> 24);
  }
};

}  // namespace

constinit const Int8Kernels kWideInt8Kernels = vector::make_int8_table<WideVnni>();

}  // namespace kt::test

#endif
