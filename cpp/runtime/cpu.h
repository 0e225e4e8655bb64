#pragma once

namespace kt {

// What both the CPU and the operating system support. Each includes those above it.
bool cpu_has_avx2();    // with FMA
bool cpu_has_avx512();  // F, BW, DQ and VL
bool cpu_has_avx512_bf16();

}  // namespace kt
