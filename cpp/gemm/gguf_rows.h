// The rows of a quantised GGUF tensor, which are runs of blocks that each hold their own scales.
#pragma once

#include "gemm/coded_matrix.h"

namespace kt {

// Separates codes from scales, and changes no value. `rows` is [out, bytes of a row], of the GGUF type that has this
// format.
Quantised split_gguf_rows(Runtime::Lease& lease, const std::string& name, const Format& format, const View& rows,
                          Index out, Index in);

}  // namespace kt
