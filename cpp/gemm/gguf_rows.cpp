#include "gemm/gguf_rows.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "base/error.h"

namespace kt {
namespace {

using Byte = std::uint8_t;

// Where one block goes. `codes` has a byte for each.
struct BlockParts {
  Byte* codes;
  Byte* scales;
  Byte* factors;
};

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
void read_pairs(const Byte* block, const BlockParts& to) {
  std::memcpy(to.factors, block, 4);
  for (Index kind = 0; kind < 2; ++kind) {
    for (Index i = 0; i < 4; ++i) {
      const Byte first = block[4 + 4 * kind + i];
      to.scales[2 * i + kind] = first & 63;
      to.scales[2 * (i + 4) + kind] = (block[12 + i] >> 4 * kind & 15) | first >> 6 << 4;
    }
  }
}

void centre(Byte* scales, Index count) {
  for (Index i = 0; i < count; ++i) scales[i] -= 32;
}

template <int ScaleBytes>
void read_nibbles(const Byte* block, const BlockParts& to) {
  std::memcpy(to.scales, block, ScaleBytes);
  read_fields<32, 16, 4>(block + ScaleBytes, to.codes);
}

void read_q5_0(const Byte* block, const BlockParts& to) {
  std::memcpy(to.scales, block, 2);
  read_fields<32, 16, 4>(block + 6, to.codes);
  read_fields<32, 1, 1, 4>(block + 2, to.codes);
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

void read_q4_k(const Byte* block, const BlockParts& to) {
  read_pairs(block, to);
  read_fields<256, 32, 4>(block + 16, to.codes);
}

void read_q5_k(const Byte* block, const BlockParts& to) {
  read_pairs(block, to);
  read_fields<256, 32, 4>(block + 48, to.codes);
  read_fields<256, 32, 1, 4>(block + 16, to.codes);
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

struct GgufType {
  Format format;
  Index block_bytes;
  void (*read)(const Byte* block, const BlockParts& to);
};

constexpr std::array kGgufTypes{
    GgufType{{Code::kInt8, ScaleType::kF16, 1, 32}, 34, read_q8_0},
    GgufType{{Code::kInt5, ScaleType::kF16, 1, 32}, 22, read_q5_0},
    GgufType{{Code::kInt4, ScaleType::kF16, 1, 32}, 18, read_nibbles<2>},
    GgufType{{Code::kIq4, ScaleType::kF16, 1, 32}, 18, read_nibbles<2>},
    GgufType{{Code::kFp4, ScaleType::kE8M0, 1, 32}, 17, read_nibbles<1>},
    GgufType{{Code::kInt6, ScaleType::kI8, 1, 16}, 210, read_q6_k},
    GgufType{{Code::kInt5, ScaleType::kU8Pair, 1, 32}, 176, read_q5_k},
    GgufType{{Code::kInt4, ScaleType::kU8Pair, 1, 32}, 144, read_q4_k},
    GgufType{{Code::kIq4, ScaleType::kI8, 1, 32}, 136, read_iq4_xs},
    GgufType{{Code::kInt3, ScaleType::kI8, 1, 16}, 110, read_q3_k},
    GgufType{{Code::kInt2, ScaleType::kU4Pair, 1, 16}, 84, read_q2_k},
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
                          Index out, Index in) {
  const auto* type = std::ranges::find(kGgufTypes, format, &GgufType::format);
  require(type != kGgufTypes.end(), "the format of ", name, " is not that of a GGUF type");
  const Index factor_bytes = factor_size(format.scale_type);
  const Index columns = factor_bytes > 0 ? kFactorColumns : 32;
  const Index scale_bytes = columns / format.group_columns * size_of(format.scale_type);
  const Index blocks = in / columns;
  require(in % columns == 0, name, " has ", in, " inputs, which are not whole blocks of ", columns);
  require_dense(name, rows, DType::kU8, {out, blocks * type->block_bytes});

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
        type->read(rows.rows().row<Byte>(row) + block * type->block_bytes,
                   {&codes[block * columns], matrix.scales.rows().row<Byte>(row) + block * scale_bytes,
                    matrix.factors.rows().row<Byte>(row) + block * factor_bytes});
      }
      write_codes(format.code, codes.data(), in, matrix.codes.rows().row<Byte>(row));
    }
  });
  return {matrix, memory};
}

}  // namespace kt
