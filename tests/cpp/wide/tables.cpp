#include "wide/tables.h"

#ifdef __x86_64__

#include "kernels/vector/int16_codes.h"
#include "kernels/vector/table.h"

namespace kt::test {
namespace {

using Wide = vector::Shape<16, 6, 4>;

struct WideBf16 : Wide {
  using Operand = Bf16;
  using Floats = vector::Floats<kLanes>;
  using Words = vector::Words<kLanes>;

  // In the order of vdpbf16ps: the upper halves first.
  [[gnu::noinline]] static void dot(int /*number*/, Floats& sum, Words a, Words b) {
    sum += vector::bits<Floats>(a & 0xffff0000) * vector::bits<Floats>(b & 0xffff0000);
    sum += vector::bits<Floats>(a << 16) * vector::bits<Floats>(b << 16);
  }
};

struct WideInt16 : vector::Shape<16, 6, 4> {
  [[gnu::noinline]] static void dot(int /*number*/, Sum& sum, Sum a, Sum b) {
    const auto high = [](Sum words) { return vector::bits<vector::Ints<kLanes>>(words) >> 16; };
    sum += vector::bits<Sum>(high(a) * high(b)) + vector::bits<Sum>(high(a << 16) * high(b << 16));
  }
};

struct WideZen4 : WideInt16 {
  static constexpr int kVectors = 2;

  static constexpr bool takes_sums(int number) { return number % 3 != 2; }

  static Sum plus_products(Sum sum, Sum a, Sum b) {
    dot(0, sum, a, b);
    return sum;
  }
};

}  // namespace

constinit const Int16Kernels kWideInt16Kernels = [] {
  Int16Kernels kernels = vector::make_int16_table<WideInt16>();
  kernels.multiply_transposed = vector::multiply_int16_transposed<WideInt16>;
  return kernels;
}();
// The converters of codes are the same in both, and are compiled once.
constinit const Int16Kernels kWideZen4Kernels{vector::pack_int16<WideZen4>,
                                              vector::multiply_int16<WideZen4>,
                                              vector::multiply_int16_codes<WideInt16>,
                                              vector::int16_passes<WideZen4>,
                                              vector::least_int16_rows,
                                              1,
                                              vector::multiply_int16_transposed<WideZen4>};
constinit const Kernels kWideKernels = vector::make_table<Wide>("wide");
constinit const Kernels kWideBf16Kernels = vector::make_table<WideBf16>("wide_bf16");

}  // namespace kt::test

#endif
