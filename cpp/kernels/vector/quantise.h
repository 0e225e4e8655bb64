// Round-to-nearest quantisation, with each scale set by its group's extremes.
#pragma once

#include "kernels/vector/codes.h"

namespace kt::vector {
namespace {

template <class V>
KT_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

// Calls `body(values, row, column)` on vectors that cover some columns. The last of a row is filled up with zeros.
template <int N, class T, class Body>
KT_INLINE void for_each_vector(const Quantising& job, Range columns, const Body& body) {
  for (Index row = 0; row < job.rows; ++row) {
    const T* source = job.source.row<T>(row);
    for (Index column = columns.begin; column < columns.end; column += N) {
      T rest[N];
      const T* from = source + column;
      if (__builtin_expect(column + N > columns.end, 0)) {
        __builtin_memset(rest, 0, sizeof(rest));
        from = static_cast<T*>(__builtin_memcpy(rest, from, (columns.end - column) * sizeof(T)));
      }
      body(load<N>(from), row, column);
    }
  }
}

// The nearest code, ties to even, in a float with a sign bit at `Sign`, saturating at `most`.
template <int N, int Sign, int Mantissa, int Bias>
KT_INLINE Words<N> to_minifloat(Floats<N> values, float most) {
  constexpr int kDropped = 23 - Mantissa;
  const auto word = bits<Words<N>>(values);
  const Floats<N> magnitude = smaller(bits<Floats<N>>(word & 0x7fffffff), splat<Floats<N>>(most));
  const auto full = bits<Words<N>>(magnitude);
  const Words<N> rounded = (full + ((1 << (kDropped - 1)) - 1) + (full >> kDropped & 1)) >> kDropped;
  // The last bit of this sum is worth the least subnormal.
  const Words<N> subnormal = bits<Words<N>>(magnitude + bits<float>((128 - Bias + kDropped) << 23)) & 0xff;
  const Words<N> normal = rounded - ((127 - Bias) << Mantissa);
  return (magnitude < bits<float>((128 - Bias) << 23) ? subnormal : normal) | word >> 31 << Sign;
}

// The nearest integer within the bounds, in the lowest byte.
template <int N>
KT_INLINE Words<N> to_integer(Floats<N> values, float least, float most) {
  return bits<Words<N>>(smaller(larger(values, splat<Floats<N>>(least)), splat<Floats<N>>(most)) + 0x1.8p23F) & 0xff;
}

template <int N>
KT_INLINE Words<N> encode(Code code, Floats<N> values) {
  if (code == Code::kInt4) return to_integer<N>(values, 0, 15);
  if (code == Code::kInt8) return to_integer<N>(values, -127, 127);
  return code == Code::kFp8 ? to_minifloat<N, 7, 3, 7>(values, 448) : to_minifloat<N, 3, 1, 1>(values, 6);
}

// For a group that reaches from -below to above.
KT_INLINE float ideal_scale(const Format& format, float below, float above) {
  const float extreme = larger(below, above);
  if (format.code == Code::kFp8) return extreme / 448;
  if (format.code == Code::kInt8) return extreme / 127;
  // Rounded down to a power of two, this puts the extreme between 3.5 and 7, where 6 is still its nearest code.
  if (format.code == Code::kFp4) return extreme / 3.5F;
  if (format.zero_points) return (below + above) / 15;
  // The extreme takes the code -8, which has no positive twin; the scale may be negative.
  return (below > above ? below : -above) / 8;
}

// Returns the value that was stored.
KT_INLINE float store_scale(ScaleType type, float scale, std::byte* to) {
  if (__builtin_fabsf(scale) < kLeastScale) scale = 0;
  if (type == ScaleType::kF32) {
    write(to, scale);
    return scale;
  }
  if (type == ScaleType::kBf16) {
    write(to, to_bf16(scale));
    return to_float(to_bf16(scale));
  }
  write(to, static_cast<std::uint8_t>(bits<std::uint32_t>(scale) >> 23));
  return bits<float>(bits<std::uint32_t>(scale) & 0x7f800000);
}

template <int N>
KT_INLINE void write_low_bytes(std::uint8_t* to, Shorts<N> halves) {
  write(to, __builtin_convertvector(halves, typename VectorOf<std::uint8_t, N>::Type));
}

template <int N, class T>
bool quantise_groups(const Quantising& job) {
  const Format format = job.format;
  Ints<N> in_range = ~Ints<N>{};
  for (Index group = 0; group * format.group_columns < job.columns; ++group) {
    const Range columns{group * format.group_columns, lesser((group + 1) * format.group_columns, job.columns)};
    Floats<N> least{};
    Floats<N> most{};
    for_each_vector<N, T>(job, columns, [&](Floats<N> values, Index, Index) KT_LAMBDA {
      in_range &= bits<Floats<N>>(bits<Words<N>>(values) & 0x7fffffff) < kScaleLimit;
      least = smaller(values, least);
      most = larger(values, most);
    });
    const float below = greatest_lane<N>(-least);
    const float scale = store_scale(format.scale_type, ideal_scale(format, below, greatest_lane<N>(most)),
                                    job.scales + group * size_of(format.scale_type));
    const float inverse = scale != 0 ? 1 / scale : 0;
    float zero_point = format.code == Code::kInt4 ? 8 : 0;
    if (format.zero_points) {
      job.zero_points[group] = to_integer<1>(Floats<1>{below * inverse}, 0, 15)[0];
      zero_point = job.zero_points[group];
    }
    for_each_vector<N, T>(job, columns, [&](Floats<N> values, Index row, Index column) KT_LAMBDA {
      const Words<N> codes = encode<N>(format.code, values * inverse + zero_point);
      write_low_bytes<N>(job.codes.row<std::uint8_t>(row) + column, narrow<N>(codes));
    });
  }
  return greatest_lane<N>(to_floats<N>(bits<Words<N>>(in_range + 1))) == 0;
}

template <int N>
bool quantise(const Quantising& arguments) {
  const Quantising job = arguments;  // a copy, which the stores cannot alias
  const bool in_range = with_type(job.source.type, [&]<class T>(T) KT_LAMBDA { return quantise_groups<N, T>(job); });
  for (Index row = 0; bits_of(job.format.code) == 4 && row < job.rows; ++row) {
    auto* codes = job.codes.row<std::uint8_t>(row);
    codes[job.columns] = 0;
    for (Index column = 0; column < job.columns; column += Index{4} * N) {
      const auto pairs = read<Shorts<2 * N>>(codes + column);
      write_low_bytes<2 * N>(codes + column / 2, pairs | pairs >> 4);
    }
  }
  return in_range;
}

}  // namespace
}  // namespace kt::vector
