#pragma once

#include <cstdint>

namespace kt {

// What both the CPU and the operating system support. Each includes those above it.
bool cpu_has_avx2();    // with FMA
bool cpu_has_avx512();  // F, BW, DQ and VL
bool cpu_has_avx512_bf16();
bool cpu_has_amx();  // tiles and their BF16 product

bool cpu_has_avx_vnni();
bool cpu_has_avx512_vnni();
bool cpu_is_zen4();
bool cpu_has_amx_int8();

bool cpu_is_intel();

// The registers that tell of AMX. A virtual machine may pass on some and not others.
struct AmxReport {
  std::uint32_t features = 0;         // CPUID 7, EDX
  std::uint64_t saved_state = 0;      // XCR0
  std::uint32_t last_palette = 0;     // CPUID 0x1D.0, EAX
  std::uint32_t tiles_and_bytes = 0;  // CPUID 0x1D.1, EBX: tiles in the upper half, a row's bytes in the lower
  std::uint32_t rows = 0;             // CPUID 0x1D.1, ECX
};

bool offers_amx(const AmxReport& report);

// Linux grants the tiles to a whole process, on request. Returns the reason for a refusal, or null.
const char* request_amx();

}  // namespace kt
