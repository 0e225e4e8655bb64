#pragma once

// For every function that a tier's source can see. An out-of-line copy compiled for a wide instruction set could be
// the one that the linker keeps, and would then run on CPUs that lack it.
#define KT_INLINE [[gnu::always_inline]] inline
#define KT_LAMBDA __attribute__((always_inline))
