// The decoders of formats whose weight is value x scale - offset. They find a code's bits through a table, so three of
// them serve ten codes.
#pragma once

#include "base/pages.h"
#include "kernels/vector/groups.h"

namespace kt::vector {
namespace {

constexpr Index kWordsInLine = kCacheLine / sizeof(std::uint32_t);
constexpr Index kLineInputs = 8;
constexpr Index kLinesInBlock = kPanel / kLineInputs;

// Where eight inputs of a block lie, in each of its two planes.
struct alignas(kCacheLine) Line {
  std::uint32_t rotations[2][16];  // to the right; four lanes for each four inputs, on into the next line
  std::uint32_t masks[2];
  std::uint32_t words[2];  // before the first row's
  std::int8_t values[16];  // of a code of up to four bits
};

struct Lines {
  Line of[kCodeCount][kLinesInBlock];
};

constexpr std::int8_t kIq2Magnitudes[4] = {8, 25, 43, 0};

constexpr Lines make_lines() {
  constexpr std::int8_t kIq4[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  Lines lines{};
  for (int number = static_cast<int>(Code::kInt4); number < kCodeCount; ++number) {
    const auto code = static_cast<Code>(number);
    const Index below[2] = {0, low_bits_of(code)};
    const Index widths[2] = {below[1], bits_of(code) - below[1]};
    for (Index index = 0; index < kLinesInBlock; ++index) {
      Line& line = lines.of[number][index];
      for (int plane = 0; plane < 2 && widths[plane] > 0; ++plane) {
        line.masks[plane] = ((1U << widths[plane]) - 1) * 0x01010101 << below[plane];
        line.words[plane] = (2 * below[plane] + 2 * index * widths[plane] / 8) * kPanel;
        for (int lane = 0; lane < 16; ++lane)
          line.rotations[plane][lane] = ((2 * index + lane / 4) * widths[plane] % 8 - below[plane]) & 31;
      }
      for (int i = 0; i < 16; ++i) {
        line.values[i] = static_cast<std::int8_t>(i);
        if (code == Code::kIq4) line.values[i] = kIq4[i];
        if (code == Code::kNvFp4) line.values[i] = kDoubledFp4[i];
        if (code == Code::kIq2) line.values[i] = static_cast<std::int8_t>(kIq2Magnitudes[i % 4] * (i < 4 ? 1 : -1));
        if (code == Code::kIq3Xxs || code == Code::kIq3S) {
          const int magnitude = code == Code::kIq3Xxs && i % 8 == 7 ? 124 : 8 + 16 * (i % 8);
          line.values[i] = static_cast<std::int8_t>(i < 8 ? magnitude : -magnitude);
        }
      }
    }
  }
  return lines;
}

constexpr Lines kLineTable = make_lines();

KT_INLINE const Line* lines_of(Code code) { return kLineTable.of[static_cast<int>(code)]; }

// Where the values of a code lie, in a format with offsets.
class ValueRange {
 public:
  KT_INLINE explicit ValueRange(Code code) {
    if (code < Code::kIq4) centre_ = radius_ = static_cast<float>((1 << bits_of(code)) - 1) / 2;
    if (code == Code::kNvFp4) radius_ = kDoubledFp4[7];
    if (code == Code::kIq2) radius_ = kIq2Magnitudes[2];
  }

  // The largest magnitude that N rows of a group can hold.
  template <int N>
  KT_INLINE Floats<N> bound(const Group& group, Index row) const {
    const Floats<N> scale = load<N>(group.scales + row);
    return magnitude_of<N>(scale) * radius_ + magnitude_of<N>(scale * centre_ - load<N>(group.offsets + row));
  }

 private:
  float centre_ = 0;
  float radius_ = 127;  // that of IQ4 also serves the IQ3 codes, which come near it
};

// `counts` are one number, or one for each lane.
template <int N>
KT_INLINE Words<N> rotate_right(Words<N> words, auto counts) {
#ifdef __AVX512F__
  if constexpr (N == 16)
    return bits<Words<N>>(
        _mm512_maskz_rorv_epi32(0xffff, bits<__m512i>(words), bits<__m512i>(splat<Words<N>>(counts))));
#endif
  return words >> counts | words << (-counts & 31);
}

// With `Wide`, for codes of two to six bits, and otherwise for four. With `Table`, a code's value is looked up.
// `words` always points at a row's first word in its block.
template <int N, bool Wide, bool Table = !Wide>
struct PlaneDecoder {
  static constexpr float kUnit = 0x1p-24F;
  // For prefetching, up to six bits count as eight.
  static constexpr int kPairs = Wide ? 2 : 4;

  KT_INLINE static Bytes<N> join(const Line& line, Words<N> low, Words<N> high, auto low_by, auto high_by) {
    if constexpr (N == 16) {
      low = rotate_right<N>(low, low_by);
    } else {
      low >>= low_by;
    }
    return bits<Bytes<N>>((low & line.masks[0]) | (rotate_right<N>(high, high_by) & line.masks[1]));
  }

  KT_INLINE static Bytes<N> values_of(const Line& line, Bytes<N> codes) {
    if constexpr (!Table) {
      return codes;
    } else if constexpr (kHasLookup<N>) {
      return lookup<N>(bits<Bytes<N>>(broadcast<N>(read<Words<4>>(line.values))), codes);
    } else {
      return bits<Bytes<N>>(look_up_words(line, bits<Words<N>>(codes), std::make_integer_sequence<int, N>()));
    }
  }

  // In general registers: a vector that is filled a byte at a time goes through memory, and stalls at each.
  template <int... Lane>
  KT_INLINE static Words<N> look_up_words(const Line& line, Words<N> codes,
                                          std::integer_sequence<int, Lane...> /*lanes*/) {
    const auto of = [&line](std::uint32_t word) KT_LAMBDA {
      std::uint32_t values = 0;
      KT_UNROLL
      for (int at = 0; at < 32; at += 8)
        values |= std::uint32_t{bits<std::uint8_t>(line.values[word >> at & 255])} << at;
      return values;
    };
    return Words<N>{of(codes[Lane])...};
  }

  // The first or the second four inputs of the line, with a lane for each of N rows.
  KT_INLINE static Int8Decoder<N> upright(const std::uint32_t* words, const Line& line, Index half) {
    const auto low = read<Words<N>>(words + line.words[0]);
    if constexpr (Wide) {
      const auto high = read<Words<N>>(words + line.words[1]);
      return {bits<Words<N>>(
          values_of(line, join(line, low, high, line.rotations[0][4 * half], line.rotations[1][4 * half])))};
    } else {
      return {bits<Words<N>>(values_of(line, Nibbles<N>::low_nibbles(low >> 4 * half)))};
    }
  }

  // Four rows, with a lane for each of N inputs from the line on.
  KT_INLINE static TransposedBytes<N> transposed(const std::uint32_t* words, const Line* line) {
    if constexpr (!Wide) {
      return {values_of(*line, Nibbles<N>::spread(read_quads<N, true>(words + line->words[0])))};
    } else {
      const Words<N> low = read_quads<N, true>(words + line->words[0], N == 16 ? line[1].words[0] - line->words[0] : 0);
      return {values_of(*line, join(*line, low, repeat_quad<N>(words + line->words[1]),
                                    read<Words<N>>(line->rotations[0]), read<Words<N>>(line->rotations[1])))};
    }
  }
};

template <class Decoder>
constexpr bool kDecodesPlanes = requires { &Decoder::upright; };

// Calls `body` with a null pointer to the decoder of these blocks.
template <int N, class Body>
KT_INLINE void with_decoder(const CodedBlocks& coded, const Body& body) {
  if (!coded.records.offsets) return with_decoder<N>(coded.code, body);
  // INT4's table changes nothing, and is slow without an instruction for it.
  if (bits_of(coded.code) == 4 && (kHasLookup<N> || coded.code != Code::kInt4))
    return body(static_cast<PlaneDecoder<N, false>*>(nullptr));
  if (coded.code == Code::kIq2) return body(static_cast<PlaneDecoder<N, true, true>*>(nullptr));
  body(static_cast<PlaneDecoder<N, true>*>(nullptr));
}

}  // namespace
}  // namespace kt::vector
