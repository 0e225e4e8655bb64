#pragma once

#include <cstdint>

#include "base/range.h"

namespace kt {

struct Cache {
  Index bytes;
  Index ways;

  // Addresses at multiples of this from each other compete for one set.
  KT_INLINE Index way_bytes() const { return bytes / ways; }
};

struct Cpu {
  // What both the CPU and the operating system support. Each of these four includes those above it.
  bool avx2 = false;    // with FMA
  bool avx512 = false;  // F, BW, DQ and VL
  bool avx512_bf16 = false;
  bool amx = false;  // tiles and their BF16 product

  bool avx_vnni = false;
  bool avx512_vnni = false;
  bool amx_int8 = false;
  bool intel = false;
  bool zen4 = false;

  // Of one core. These common sizes stand where the system reports none, as on Arm.
  Cache l1{32 << 10, 8};
  Cache l2{512 << 10, 8};
};

// It is read once, so all threads of a process get the same, whichever cores they run on.
const Cpu& this_cpu();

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
