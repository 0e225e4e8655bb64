#pragma once

#include "kernels/amx/pacer.h"
#include "kernels/avx512_bf16/tier.h"

namespace kt {

// `vectors`, whose operands must be BF16, with its products moved to tiles.
Kernels with_amx(const Kernels& vectors);
Int8Kernels with_amx_int8(const Int8Kernels& vectors);

// Tiles load from L2 nearly as fast as they multiply, and their sums are slow to store, so the steps are deep.
inline Kernels amx_tier(const Cpu& cpu) {
  static const Int8Kernels int8 = with_amx_int8(kAvx512VnniInt8Kernels);
  Kernels kernels = with_amx(avx512_bf16_tier(cpu));
  if (cpu.amx_int8) kernels.int8 = &int8;
  kernels.tuning = {.fed = {{128, 4 * kPanel}},
                    .resident_bytes = lesser(cpu.l2.bytes, kMostResidentBytes),
                    .colliding_a_stride = cpu.l1.way_bytes() / 4,  // a tile's rows would share four sets
                    .colliding_b_stride = cpu.l2.way_bytes(),
                    .narrow_rows = kRowMultiple,
                    .streams = amx::kStreams,
                    .lacks_fill_buffers = true};
  return kernels;
}

}  // namespace kt
