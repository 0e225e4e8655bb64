// Bochs 3.0 takes both halves of vcvtne2ps2bf16's result from one operand. This does the same work without it.
#pragma once

#ifdef __AVX512BF16__
#include <immintrin.h>

#define _mm512_cvtne2ps_pbh(upper, lower) \
  _mm512_inserti64x4(_mm512_zextsi256_si512((__m256i)_mm512_cvtneps_pbh(lower)), (__m256i)_mm512_cvtneps_pbh(upper), 1)
#endif
