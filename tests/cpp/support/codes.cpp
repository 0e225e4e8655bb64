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
  if (code == Code::kFp4 || code == Code::kNvFp4) return minifloat(bits, 2, 1);
  constexpr double kIq4[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  if (code == Code::kIq4) return kIq4[bits];
  constexpr double kIq2[] = {8, 25, 43, 0, -8, -25, -43, 0};
  if (code == Code::kIq2) return kIq2[bits];
  constexpr double kIq3Xxs[] = {4, 12, 20, 28, 36, 44, 52, 62};
  if (code == Code::kIq3Xxs) return kIq3Xxs[bits % 8] * (bits < 8 ? 2 : -2);
  if (code == Code::kIq3S) return static_cast<double>(2 * (bits % 8) + 1) * (bits < 8 ? 8 : -8);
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

// Writes the small numbers that factors multiply, and returns them: a scale, and an offset. Some are zero.
std::pair<float, float> draw_small_scale(Random& random, Scale type, std::uint8_t* to) {
  if (type == Scale::kI8) return {static_cast<std::int8_t>(*to = random.below(256)), 0};
  if (type == Scale::kE4M3) return {minifloat(*to = 0x60 + random.below(31), 4, 3), 0};
  if (type == Scale::kOdd4) return {(2.0 * (*to = random.below(16)) + 1) / 8, 0};
  if (type == Scale::kSignedOdd4) return {2 * (*to = random.below(16)) - 15, 0};
  const Index limit = type == Scale::kU8Pair ? 64 : 16;
  const Index scale = random.below(limit);
  const Index offset = random.below(limit);
  if (type == Scale::kU8Pair) to[1] = offset;
  to[0] = type == Scale::kU8Pair ? scale : scale | offset << 4;
  return {scale, offset};
}

void put_code(Code code, Index bits, Index column, std::uint8_t* row) {
  const Index size = bits_of(code);
  if (size % 4 == 0) return void(row[column * size / 8] |= bits << column * size % 8);
  row += column / kPanel * kPanel * size / 8;
  const Index low = low_bits_of(code);
  for (const auto& [below, width] : {std::pair<Index, Index>{0, low}, {low, size - low}}) {
    const Index place = column % kPanel / 4 * width;
    if (width > 0) row[below * kPanel / 8 + place / 8 * 4 + column % 4] |= (bits >> below) % (1 << width) << place % 8;
  }
}

}  // namespace

const std::vector<Format> kFormats{
    {Code::kFp8, Scale::kF32, 128, 128},    {Code::kFp8, Scale::kBf16, 1, 0},  {Code::kFp8, Scale::kE8M0, 24, 40},
    {Code::kFp8, Scale::kF32, 64, 24},      {Code::kInt8, Scale::kBf16, 1, 0}, {Code::kInt8, Scale::kF32, 64, 48},
    {Code::kInt4, Scale::kBf16, 1, 32},     {Code::kInt4, Scale::kF16, 1, 8},  {Code::kInt4, Scale::kBf16, 1, 96, true},
    {Code::kInt4, Scale::kF32, 1, 0, true}, {Code::kFp4, Scale::kE8M0, 1, 32},
};

const std::vector<Format> kFormatsWithOffsets{
    {Code::kInt2, Scale::kU4Pair, 1, 16},    {Code::kInt3, Scale::kI8, 1, 16},
    {Code::kInt4, Scale::kU8Pair, 1, 32},    {Code::kInt5, Scale::kU8Pair, 1, 32},
    {Code::kInt5, Scale::kF16, 1, 32},       {Code::kInt6, Scale::kI8, 1, 16},
    {Code::kIq4, Scale::kF16, 1, 32},        {Code::kIq4, Scale::kI8, 1, 32},
    {Code::kNvFp4, Scale::kE4M3, 1, 16},     {Code::kInt4, Scale::kF16Pair, 1, 32},
    {Code::kInt5, Scale::kF16Pair, 1, 32},   {Code::kInt2, Scale::kI8, 1, 32},
    {Code::kIq2, Scale::kOdd4, 1, 16},       {Code::kIq3Xxs, Scale::kOdd4, 1, 32},
    {Code::kIq3S, Scale::kOdd4, 1, 32},      {Code::kInt2, Scale::kSignedOdd4, 1, 32},
    {Code::kInt2, Scale::kSignedOdd4, 1, 8},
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
  const Index row_bytes = code_bytes(format.code, in);
  const Index scale_bytes = size_of(format.scale_type);
  const auto bytes = [](std::vector<std::uint8_t>& memory, Index rows, Index columns) {
    memory.resize(rows * columns);
    return View::dense(memory.data(), DType::kU8, {rows, columns});
  };
  matrix = {bytes(codes, out, row_bytes), bytes(scales, row_groups, groups * scale_bytes),
            format.zero_points ? bytes(zero_points, out, groups) : View()};
  for (auto& zero_point : zero_points) zero_point = random.below(16);
  const double typical = format.code == Code::kFp8 ? 200 : (bits == 8 ? 127 : 8);
  const Scale type = format.scale_type;
  const Scale factor_type = type == Scale::kE4M3 ? Scale::kF32 : Scale::kF16;
  const Index span = type == Scale::kE4M3 ? in : kFactorColumns;
  if (factor_size(type) > 0) matrix.factors = bytes(factors, out, ceil_div(in, span) * factor_size(type));
  std::uint8_t* next_factor = factors.data();
  const auto draw_factor = [&](double about) {
    return draw_scale(random, factor_type, about, std::exchange(next_factor, next_factor + size_of(factor_type)));
  };
  std::vector<std::pair<float, float>> scales_and_offsets(row_groups * groups);
  std::pair<float, float> factor;
  for (Index i = 0; i < row_groups * groups; ++i) {
    if (type == Scale::kF16Pair) {
      scales_and_offsets[i] = {draw_scale(random, Scale::kF16, size / typical, &scales[i * scale_bytes]),
                               draw_scale(random, Scale::kF16, size, &scales[i * scale_bytes + 2])};
      continue;
    }
    if (factors.empty()) {
      scales_and_offsets[i].first = draw_scale(random, type, size / typical, &scales[i * scale_bytes]);
      continue;
    }
    if (i % groups * group_columns % span == 0)
      factor = {draw_factor(size / 1024), is_pair(type) ? draw_factor(size / 256) : 0};
    const auto [scale, offset] = draw_small_scale(random, type, &scales[i * scale_bytes]);
    scales_and_offsets[i] = {scale * factor.first, offset * factor.second};
    if (type == Scale::kSignedOdd4) scales_and_offsets[i].second = scale * factor.first * 7 / 8;
  }
  const Index middle = is_pair(type) || is_nibble(type) ? 0 : 1 << (bits - 1);
  double least = 0;
  double most = 0;
  for (Index code = 0; format.has_offsets() && code < 1 << bits; ++code) {
    least = std::min(least, value_of(format.code, code, middle));
    most = std::max(most, value_of(format.code, code, middle));
  }
  for (Index row = 0; row < out; ++row) {
    for (Index column = 0; column < in; ++column) {
      Index code = random.below(1 << bits);
      if (format.code == Code::kFp8 && code % 128 == 127) code -= 127;
      put_code(format.code, code, column, &codes[row * row_bytes]);
      const Index group = column / group_columns;
      const double value = value_of(format.code, code, format.zero_points ? zero_points[row * groups + group] : middle);
      const auto [scale, offset] = scales_and_offsets[row / format.group_rows * groups + group];
      unrounded.push_back(static_cast<float>(value * scale - offset));
      bounds.push_back(std::max(std::abs(least * scale - offset), std::abs(most * scale - offset)));
      weights.push_back(to_float(to_bf16(static_cast<float>(unrounded.back()))));
    }
  }
}

}  // namespace kt::test
