// The rows of a quantised GGUF tensor, which are runs of blocks that each hold their own scales.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "quant/coded_matrix.h"

namespace kt {
namespace {

using Byte = std::uint8_t;

// Where one block goes. `codes` has a byte for each. Some types take them from a codebook.
struct BlockParts {
  Byte* codes;
  Byte* scales;
  Byte* factors;
  const Byte* codebook;
};

template <class T>
T element(const Byte* array, Index index) {
  T value;
  std::memcpy(&value, array + index * sizeof(T), sizeof(T));
  return value;
}

// Reads `Count` fields of `Bits` bits. Each run of them lies in the same bits of as many bytes, and the next run in the
// bits above, until those bytes are full. They become the bits from `At` on of `to`.
template <int Count, int Run, int Bits, int At = 0>
void read_fields(const Byte* __restrict from, Byte* __restrict to) {
#pragma GCC unroll 32
  for (Index run = 0; run < Count / Run; ++run) {
    for (Index i = 0; i < Run; ++i) {
      const Byte field = from[run * Bits / 8 * Run + i] >> run * Bits % 8 & ((1 << Bits) - 1);
      to[run * Run + i] = At == 0 ? field : to[run * Run + i] | field << At;
    }
  }
}

// Q4_K and Q5_K begin with two factors, and eight scales and offsets of six bits.
template <int Bits>
void read_with_pairs(const Byte* block, const BlockParts& to) {
  std::memcpy(to.factors, block, 4);
  for (Index kind = 0; kind < 2; ++kind) {
    for (Index i = 0; i < 4; ++i) {
      const Byte first = block[4 + 4 * kind + i];
      to.scales[2 * i + kind] = first & 63;
      to.scales[2 * (i + 4) + kind] = (block[12 + i] >> 4 * kind & 15) | first >> 6 << 4;
    }
  }
  read_fields<256, 32, 4>(block + (Bits == 5 ? 48 : 16), to.codes);
  if constexpr (Bits == 5) read_fields<256, 32, 1, 4>(block + 16, to.codes);
}

void centre(Byte* scales, Index count) {
  for (Index i = 0; i < count; ++i) scales[i] -= 32;
}

// A block of 32 weights has its scale, then any fifth bits of its codes, then their nibbles.
template <int Bits, int ScaleBytes>
void read_nibbles(const Byte* block, const BlockParts& to) {
  std::memcpy(to.scales, block, ScaleBytes);
  if constexpr (ScaleBytes == 4) to.scales[3] ^= 0x80;  // Q4_1 and Q5_1 add their second number; we subtract an offset
  read_fields<32, 16, 4>(block + ScaleBytes + (Bits == 5 ? 4 : 0), to.codes);
  if constexpr (Bits == 5) read_fields<32, 1, 1, 4>(block + ScaleBytes, to.codes);
}

void read_q8_0(const Byte* block, const BlockParts& to) {
  std::memcpy(to.scales, block, 2);
  std::memcpy(to.codes, block + 2, 32);
}

void read_q2_k(const Byte* block, const BlockParts& to) {
  std::memcpy(to.scales, block, 16);
  read_fields<256, 32, 2>(block + 16, to.codes);
  std::memcpy(to.factors, block + 80, 4);
}

void read_q3_k(const Byte* block, const BlockParts& to) {
  read_fields<256, 32, 2>(block + 32, to.codes);
  read_fields<256, 32, 1, 2>(block, to.codes);
  read_fields<16, 8, 4>(block + 96, to.scales);
  read_fields<16, 4, 2, 4>(block + 104, to.scales);
  centre(to.scales, 16);
  std::memcpy(to.factors, block + 108, 2);
}

void read_q6_k(const Byte* block, const BlockParts& to) {
  read_fields<256, 64, 4>(block, to.codes);
  read_fields<256, 32, 2, 4>(block + 128, to.codes);
  std::memcpy(to.scales, block + 192, 16);
  std::memcpy(to.factors, block + 208, 2);
}

void read_iq4_xs(const Byte* block, const BlockParts& to) {
  std::memcpy(to.factors, block, 2);
  read_fields<8, 1, 4>(block + 4, to.scales);
  read_fields<8, 1, 2, 4>(block + 2, to.scales);
  centre(to.scales, 8);
  read_fields<256, 16, 4>(block + 8, to.codes);
}

// A ternary weight is its digit less one. A digit of TQ2_0 may be 3, so INT2 holds them negated, with the scale -1.
void finish_ternary(const Byte* factor, const BlockParts& to) {
  for (Index i = 0; i < kFactorColumns; ++i) to.codes[i] = 3 - to.codes[i];
  std::memset(to.scales, 0xff, 8);
  std::memcpy(to.factors, factor, 2);
}

// A byte is a fraction of 256, whose first digits in base three are weights. A run takes one digit from each byte.
void read_tq1_0(const Byte* block, const BlockParts& to) {
  Byte* next = to.codes;
  for (const auto& [first, run, digits] : {std::array{0, 32, 5}, {32, 16, 5}, {48, 4, 4}}) {
    for (int digit = 0, power = 1; digit < digits; ++digit, power *= 3) {
      for (int i = 0; i < run; ++i) *next++ = static_cast<Byte>(block[first + i] * power) * 3 >> 8;
    }
  }
  finish_ternary(block + 52, to);
}

void read_tq2_0(const Byte* block, const BlockParts& to) {
  read_fields<256, 32, 2>(block, to.codes);
  finish_ternary(block + 64, to);
}

// The types with codebooks give their weights eight at a time. Here such a line is a word with a byte for each.
using Line = std::uint64_t;
constexpr Index kLines = kFactorColumns / 8;
constexpr Line kEachByte = 0x0101010101010101;

// Bit i of `signs` goes to bit `At` of code i.
template <int At>
void write_line(const BlockParts& to, Index line, Line magnitudes, Line signs) {
  const Line apart = ((signs * kEachByte & 0x8040201008040201) + 0x7f * kEachByte) >> 7 & kEachByte;
  const Line codes = magnitudes | apart << At;
  std::memcpy(to.codes + 8 * line, &codes, sizeof(codes));
}

// Of eight signs, seven are stored. The last makes the number of negative weights even.
Line with_parity(std::uint32_t bits) { return (bits & 127) | (std::popcount(bits & 127) & 1U) << 7; }

// The IQ3 types have entries of four weights.
Line two_entries(const Byte* codebook, Index first, Index second) {
  return element<std::uint32_t>(codebook, first) | Line{element<std::uint32_t>(codebook, second)} << 32;
}

// Each 32 weights have four bytes of entries, and a word with their signs and their scale.
void read_iq2_xxs(const Byte* block, const BlockParts& to) {
  std::memcpy(to.factors, block, 2);
  for (Index line = 0; line < kLines; ++line) {
    const Byte* const group = block + 2 + line / 4 * 8;
    const auto word = element<std::uint32_t>(group, 1);
    write_line<2>(to, line, element<Line>(to.codebook, group[line % 4]), with_parity(word >> line % 4 * 7));
    to.scales[line / 4] = word >> 28;
  }
}

void read_iq2_xs(const Byte* block, const BlockParts& to) {
  std::memcpy(to.factors, block, 2);
  for (Index line = 0; line < kLines; ++line) {
    const auto both = element<std::uint16_t>(block + 2, line);
    write_line<2>(to, line, element<Line>(to.codebook, both & 511), with_parity(both >> 9));
  }
  read_fields<16, 1, 4>(block + 66, to.scales);
}

void read_iq2_s(const Byte* block, const BlockParts& to) {
  std::memcpy(to.factors, block, 2);
  std::array<Byte, kLines> high;
  read_fields<kLines, 1, 2>(block + 66, high.data());
  for (Index line = 0; line < kLines; ++line)
    write_line<2>(to, line, element<Line>(to.codebook, block[2 + line] | high[line] << 8), block[34 + line]);
  read_fields<16, 1, 4>(block + 74, to.scales);
}

void read_iq3_xxs(const Byte* block, const BlockParts& to) {
  std::memcpy(to.factors, block, 2);
  for (Index line = 0; line < kLines; ++line) {
    const auto word = element<std::uint32_t>(block + 66, line / 4);
    write_line<3>(to, line, two_entries(to.codebook, block[2 + 2 * line], block[3 + 2 * line]),
                  with_parity(word >> line % 4 * 7));
    to.scales[line / 4] = word >> 28;
  }
}

void read_iq3_s(const Byte* block, const BlockParts& to) {
  std::memcpy(to.factors, block, 2);
  const auto entry = [block](Index i) { return block[2 + i] | (block[66 + i / 8] >> i % 8 & 1) << 8; };
  for (Index line = 0; line < kLines; ++line)
    write_line<3>(to, line, two_entries(to.codebook, entry(2 * line), entry(2 * line + 1)), block[74 + line]);
  read_fields<8, 1, 4>(block + 106, to.scales);
}

// An IQ1 weight is -1, 0 or 1, shifted up or down by 1/8, times an odd scale. The zero point shifts up, so a shift down
// negates both the codes and the scale. Returns that scale.
Byte write_shifted_line(const BlockParts& to, Index line, Index entry, int scale, bool down) {
  const Line codes = element<Line>(to.codebook, entry);
  write_line<0>(to, line, down ? 2 * kEachByte - codes : codes, 0);
  return down ? 7 - scale : 8 + scale;
}

void read_iq1_s(const Byte* block, const BlockParts& to) {
  std::memcpy(to.factors, block, 2);
  for (Index line = 0; line < kLines; ++line) {
    const auto rest = element<std::uint16_t>(block + 34, line / 4);
    const Index entry = block[2 + line] | (rest >> line % 4 * 3 & 7) << 8;
    to.scales[line / 4] = write_shifted_line(to, line, entry, rest >> 12 & 7, rest >= 0x8000);
  }
}

// The factor is spread over the top nibbles of the four words of scales.
void read_iq1_m(const Byte* block, const BlockParts& to) {
  for (Index i = 0; i < 2; ++i) to.factors[i] = block[49 + 4 * i] >> 4 | (block[51 + 4 * i] & 0xf0);
  std::array<Byte, kLines> rest;
  read_fields<kLines, 1, 4>(block + 32, rest.data());
  for (Index line = 0; line < kLines; ++line) {
    const int scale = element<std::uint16_t>(block + 48, line / 8) >> line / 2 % 4 * 3 & 7;
    to.scales[line] = write_shifted_line(to, line, block[line] | (rest[line] & 7) << 8, scale, rest[line] >= 8);
  }
}

struct GgufType {
  Format format;
  Index block_bytes;
  void (*read)(const Byte* block, const BlockParts& to);
  Index entries = 0;  // of its codebook
  Index entry_weights = 8;
};

constexpr std::array kGgufTypes{
    GgufType{{Code::kInt8, ScaleType::kF16, 1, 32}, 34, read_q8_0},
    GgufType{{Code::kInt5, ScaleType::kF16, 1, 32}, 22, read_nibbles<5, 2>},
    GgufType{{Code::kInt4, ScaleType::kF16, 1, 32}, 18, read_nibbles<4, 2>},
    GgufType{{Code::kIq4, ScaleType::kF16, 1, 32}, 18, read_nibbles<4, 2>},
    GgufType{{Code::kFp4, ScaleType::kE8M0, 1, 32}, 17, read_nibbles<4, 1>},
    GgufType{{Code::kInt6, ScaleType::kI8, 1, 16}, 210, read_q6_k},
    GgufType{{Code::kInt5, ScaleType::kU8Pair, 1, 32}, 176, read_with_pairs<5>},
    GgufType{{Code::kInt4, ScaleType::kU8Pair, 1, 32}, 144, read_with_pairs<4>},
    GgufType{{Code::kIq4, ScaleType::kI8, 1, 32}, 136, read_iq4_xs},
    GgufType{{Code::kInt3, ScaleType::kI8, 1, 16}, 110, read_q3_k},
    GgufType{{Code::kInt2, ScaleType::kU4Pair, 1, 16}, 84, read_q2_k},
    GgufType{{Code::kInt5, ScaleType::kF16Pair, 1, 32}, 24, read_nibbles<5, 4>},
    GgufType{{Code::kInt4, ScaleType::kF16Pair, 1, 32}, 20, read_nibbles<4, 4>},
    GgufType{{Code::kInt2, ScaleType::kI8, 1, 32}, 66, read_tq2_0},
    GgufType{{Code::kInt2, ScaleType::kI8, 1, 32}, 54, read_tq1_0},
    GgufType{{Code::kIq3S, ScaleType::kOdd4, 1, 32}, 110, read_iq3_s, 512, 4},
    GgufType{{Code::kIq3Xxs, ScaleType::kOdd4, 1, 32}, 98, read_iq3_xxs, 256, 4},
    GgufType{{Code::kIq2, ScaleType::kOdd4, 1, 16}, 82, read_iq2_s, 1024},
    GgufType{{Code::kIq2, ScaleType::kOdd4, 1, 16}, 74, read_iq2_xs, 512},
    GgufType{{Code::kIq2, ScaleType::kOdd4, 1, 32}, 66, read_iq2_xxs, 256},
    GgufType{{Code::kInt2, ScaleType::kSignedOdd4, 1, 8}, 56, read_iq1_m, 2048},
    GgufType{{Code::kInt2, ScaleType::kSignedOdd4, 1, 32}, 50, read_iq1_s, 2048},
};

// Bits [At, At + Bits) of a block's kPanel codes, as a plane.
template <int Bits, int At>
void write_plane(const Byte* __restrict codes, Byte* __restrict to) {
  constexpr std::uint32_t kMask = ((1U << Bits) - 1) * 0x01010101;
  std::array<std::uint32_t, kPanel / 4> quads;
  std::array<std::uint32_t, std::size_t{2} * Bits> words{};
  std::memcpy(quads.data(), codes, kPanel);
#pragma GCC unroll 16
  for (std::size_t i = 0; i < quads.size(); ++i) words[i * Bits / 8] |= (quads[i] >> At & kMask) << i * Bits % 8;
  std::memcpy(to + Index{8} * At, words.data(), sizeof(words));
}

void write_codes(Code code, const Byte* __restrict codes, Index count, Byte* __restrict to) {
  const Index bits = bits_of(code);
  if (bits == 8) std::memcpy(to, codes, count);
  for (Index i = 0; bits == 4 && i < count / 2; ++i) to[i] = codes[2 * i] | codes[2 * i + 1] << 4;
  for (Index first = 0; bits % 4 != 0 && first < count; first += kPanel, to += 8 * bits) {
    (bits < 4 ? write_plane<2, 0> : write_plane<4, 0>)(codes + first, to);
    if (bits == 3) write_plane<1, 2>(codes + first, to);
    if (bits > 4) (bits == 5 ? write_plane<1, 4> : write_plane<2, 4>)(codes + first, to);
  }
}

}  // namespace

Quantised split_gguf_rows(Runtime::Lease& lease, const std::string& name, const Format& format, const View& rows,
                          const View& codebook, Index out, Index in) {
  require(std::ranges::count(kGgufTypes, format, &GgufType::format) > 0, "the format of ", name,
          " is not that of a GGUF type");
  const Index factor_bytes = factor_size(format.scale_type);
  const Index columns = factor_bytes > 0 ? kFactorColumns : 32;
  const Index scale_bytes = columns / format.group_columns * size_of(format.scale_type);
  const Index blocks = in / columns;
  require(in % columns == 0, name, " has ", in, " inputs, which are not whole blocks of ", columns);
  const auto* type = std::ranges::find_if(kGgufTypes, [&](const GgufType& each) {
    return each.format == format && blocks * each.block_bytes == rows.shape[1];
  });
  require(type != kGgufTypes.end(), "the rows of ", name, " do not have the size of its GGUF type");
  require_dense(name, rows, DType::kU8, {out, blocks * type->block_bytes});
  if (type->entries > 0) {
    require(static_cast<bool>(codebook), "the codebook of ", name, " is missing");
    require_dense("the codebook of " + name, codebook, DType::kU8, {type->entries, type->entry_weights});
  }

  const Index row_bytes = code_bytes(format.code, in);
  const Buffer memory(out * (row_bytes + blocks * (scale_bytes + factor_bytes)));
  Byte* next = memory.as<Byte>();
  const auto take = [&](Index bytes) {
    return bytes > 0 ? View::dense(std::exchange(next, next + out * bytes), DType::kU8, {out, bytes}) : View();
  };
  const CodedMatrix matrix{
      .codes = take(row_bytes), .scales = take(blocks * scale_bytes), .factors = take(blocks * factor_bytes)};
  lease.for_each("split", even_tasks(out, kPanel), [&](const Task& task) {
    std::vector<Byte> codes(round_up(in, kPanel));
    for (Index row = task.rows.begin; row < task.rows.end; ++row) {
      for (Index block = 0; block < blocks; ++block) {
        type->read(
            rows.rows().row<Byte>(row) + block * type->block_bytes,
            {&codes[block * columns], matrix.scales.rows().row<Byte>(row) + block * scale_bytes,
             matrix.factors.rows().row<Byte>(row) + block * factor_bytes, static_cast<const Byte*>(codebook.data)});
      }
      write_codes(format.code, codes.data(), in, matrix.codes.rows().row<Byte>(row));
    }
  });
  return {matrix, memory};
}

}  // namespace kt
