#include "support/codes.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"

namespace kt::test {
namespace {

using Scale = ScaleType;

double minifloat(Index code, int exponent_bits, int mantissa_bits) {
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const int exponent = static_cast<int>(code >> mantissa_bits) % (1 << exponent_bits);
  const double fraction = std::ldexp(static_cast<double>(code % (1 << mantissa_bits)), -mantissa_bits);
  const double magnitude = std::ldexp((exponent > 0 ? 1 : 0) + fraction, std::max(exponent, 1) - bias);
  return code >> (exponent_bits + mantissa_bits) != 0 ? -magnitude : magnitude;
}

double value_of(Code code, Index bits, Index zero_point) {
  if (code == Code::kFp8) return minifloat(bits, 4, 3);
  if (code == Code::kFp4) return minifloat(bits, 2, 1);
  return static_cast<double>(code == Code::kInt8 ? static_cast<std::int8_t>(bits) : bits - zero_point);
}

// Writes a scale that is about `size`, of either sign where the type has one, and returns its value.
float draw_scale(Random& random, Scale type, double size, std::uint8_t* to) {
  const auto put = [to](auto bits) { std::memcpy(to, &bits, sizeof(bits)); };
  const auto scale = static_cast<float>(size * (0.5 + random.uniform()) * (random.below(4) == 0 ? -1 : 1));
  if (type == Scale::kF32) return put(scale), scale;
  if (type == Scale::kBf16) return put(to_bf16(scale)), to_float(to_bf16(scale));
  const int exponent = std::ilogb(scale);
  if (type == Scale::kE8M0) return put(static_cast<std::uint8_t>(exponent + 127)), std::ldexp(1.0F, exponent);
  const Index half = std::max(exponent + 15, 0) << 10 | random.below(1024) | random.below(2) << 15;
  return put(static_cast<std::uint16_t>(half)), static_cast<float>(minifloat(half, 5, 10));
}

}  // namespace

const std::vector<Format> kFormats{
    {Code::kFp8, Scale::kF32, 128, 128},    {Code::kFp8, Scale::kBf16, 1, 0},  {Code::kFp8, Scale::kE8M0, 24, 40},
    {Code::kFp8, Scale::kF32, 64, 24},      {Code::kInt8, Scale::kBf16, 1, 0}, {Code::kInt8, Scale::kF32, 64, 48},
    {Code::kInt4, Scale::kBf16, 1, 32},     {Code::kInt4, Scale::kF16, 1, 8},  {Code::kInt4, Scale::kBf16, 1, 96, true},
    {Code::kInt4, Scale::kF32, 1, 0, true}, {Code::kFp4, Scale::kE8M0, 1, 32},
};

std::string describe(const Format& format) {
  return concat("code ", static_cast<int>(format.code), " in groups of ", format.group_rows, " x ",
                format.group_columns);
}

RandomMatrix::RandomMatrix(Random& random, const Format& format, Index out, Index in, double size) {
  const Index bits = bits_of(format.code);
  const Index group_columns = format.group_columns > 0 ? format.group_columns : in;
  const Index groups = ceil_div(in, group_columns);
  const Index row_groups = ceil_div(out, format.group_rows);
  const Index row_bytes = ceil_div(in * bits, 8);
  const Index scale_bytes = size_of(format.scale_type);
  const auto bytes = [](std::vector<std::uint8_t>& memory, Index rows, Index columns) {
    memory.resize(rows * columns);
    return View::dense(memory.data(), DType::kU8, {rows, columns});
  };
  matrix = {bytes(codes, out, row_bytes), bytes(scales, row_groups, groups * scale_bytes),
            format.zero_points ? bytes(zero_points, out, groups) : View()};
  for (auto& zero_point : zero_points) zero_point = random.below(16);
  const double typical = format.code == Code::kFp8 ? 200 : (bits == 8 ? 127 : 8);
  std::vector<float> scale_values;
  scale_values.reserve(row_groups * groups);
  for (Index i = 0; i < row_groups * groups; ++i) {
    scale_values.push_back(draw_scale(random, format.scale_type, size / typical, &scales[i * scale_bytes]));
  }
  for (Index row = 0; row < out; ++row) {
    for (Index column = 0; column < in; ++column) {
      Index code = random.below(1 << bits);
      if (format.code == Code::kFp8 && code % 128 == 127) code -= 127;
      codes[row * row_bytes + column * bits / 8] |= code << column * bits % 8;
      const Index group = column / group_columns;
      const double value = value_of(format.code, code, format.zero_points ? zero_points[row * groups + group] : 8);
      const float scale = scale_values[row / format.group_rows * groups + group];
      weights.push_back(to_float(to_bf16(static_cast<float>(value) * scale)));
    }
  }
}

}  // namespace kt::test
