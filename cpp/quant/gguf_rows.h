// The rows of a quantised GGUF tensor, which are runs of blocks that each hold their own scales.
#pragma once

#include "quant/coded_matrix.h"

namespace kt {

// Separates codes from scales, and changes no value. `rows` is [out, bytes of a row], of the GGUF type that has this
// format and this size. The IQ1, IQ2 and IQ3 types need their `codebook`: bytes, [entries, weights of an entry], each
// the rank of its value among the codebook's distinct values.
Quantised split_gguf_rows(Runtime::Lease& lease, const std::string& name, const Format& format, const View& rows,
                          const View& codebook, Index out, Index in);

}  // namespace kt
