// Quantised matrices, from scalar definitions of the codes.
#pragma once

#include <string>

#include "quant/coded_matrix.h"
#include "support/tensor.h"

namespace kt::test {

extern const std::vector<Format> kFormats;
extern const std::vector<Format> kFormatsWithOffsets;

std::string describe(const Format& format);

// Random codes and scales, whose weights are at most about `size`.
struct RandomMatrix {
  RandomMatrix(Random& random, const Format& format, Index out, Index in, double size);

  std::vector<std::uint8_t> codes, scales, zero_points, factors;
  CodedMatrix matrix;
  Values weights;
  Values unrounded;
  Values bounds;  // with offsets: the largest magnitude that each weight could have with another code
};

}  // namespace kt::test
