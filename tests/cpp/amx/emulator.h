// Runs AMX machine code on a CPU without AMX. There each tile instruction raises SIGILL, and a handler carries it out
// on tiles of its own, one set for each thread. Where the hardware would fault, the process ends with the broken rule.
// The handler also carries out AVX-VNNI's vpdpbusd.
#pragma once

#include "kernels/table.h"

namespace kt::test {

// An instruction that the CPU has raises no signal, and so runs on the hardware.
void install_amx_emulator();
bool amx_is_emulated();

// Of all threads.
struct TileCounts {
  Index configurations = 0;
  Index loads = 0;
  Index stores = 0;
  Index products = 0;
  Index multiply_adds = 0;
};

// Since the last call.
TileCounts take_tile_counts();

}  // namespace kt::test
