// A span's words are transposed first, as those of a packed block are. All that follows works on whole vectors.
#pragma once

#include "base/pages.h"
#include "kernels/gguf.h"
#include "kernels/vector/gguf_blocks.h"

namespace kt::vector::gguf {
namespace {

constexpr Index kQuadsInBlock = kPanel / 4;

template <int Bytes>
constexpr Index kSquares = (Bytes + sizeof(Word) - 1) / sizeof(Word);

// The first `Bytes` of kLanes rows, with a lane for each. The last rows are copied, since a square may run past them.
template <int Bytes>
KT_INLINE void transpose_rows(const GgufSource& source, Index first_row, Word* words) {
  const std::byte* from = source.first + lesser(first_row, source.rows) * source.stride;
  Index stride = source.stride;
  Word edge[kLanes][kSquares<Bytes>];
  if (source.bytes < Bytes || first_row + kLanes >= source.rows) {
    __builtin_memset(edge, 0, sizeof(edge));
    for (Index row = 0; row < lesser(kLanes, source.rows - first_row); ++row)
      __builtin_memcpy(edge[row], from + row * stride, lesser(Bytes, source.bytes));
    from = reinterpret_cast<const std::byte*>(edge);
    stride = sizeof(edge[0]);
  }
  _Pragma("GCC unroll 1") for (Index square = 0; square < kSquares<Bytes>; ++square, from += sizeof(Word)) {
    // In one burst, the prefetches would wait for each other while nothing is computed.
    KT_UNROLL
    for (Index line = 0; line < Index{kLanes * sizeof(Word)}; line += kCacheLine) {
      const Index offset = first_row * Bytes + square * Index{kLanes * sizeof(Word)} + line;
      for (const std::byte* ahead : source.ahead) prefetch_to_l2(ahead + offset);
    }
    Word rows[kLanes];
    KT_UNROLL
    for (int row = 0; row < kLanes; ++row) rows[row] = read<Word>(from + row * stride);
    transpose_square(rows);
    KT_UNROLL
    for (int column = 0; column < kLanes; ++column) words[kLanes * square + column] = rows[column];
  }
}

// Bits [At, At + Bits) of a block's codes, as a plane.
template <int Bits, int At>
KT_INLINE void write_plane(const Word* quads, std::uint32_t* block) {
  constexpr Index kQuadsInWord = 8 / Bits;
  KT_UNROLL
  for (Index index = 0; index < kQuadsInBlock / kQuadsInWord; ++index) {
    Word word{};
    KT_UNROLL
    for (Index i = 0; i < kQuadsInWord; ++i)
      word |= (quads[index * kQuadsInWord + i] >> At & ((1U << Bits) - 1) * kEachByte) << i * Bits;
    write(block + (Index{2} * At + index) * kPanel, word);
  }
}

template <int Bits, int GroupColumns, int BlockColumns, int BlockBytes, auto Read>
void read_span(const GgufSource& source, GgufSpan& span) {
  constexpr int kBytes = kFactorColumns / BlockColumns * BlockBytes;
  constexpr int kLow = Bits == 8 ? 8 : Bits < 4 ? 2 : 4;
  for (Index row = 0; row < kPanel; row += kLanes) {
    Word words[kLanes * kSquares<kBytes> + 1];
    words[kLanes * kSquares<kBytes>] = Word{};  // A reader may take a word that begins in the last one.
    transpose_rows<kBytes>(source, row, words);
    Word quads[kFactorColumns / 4];
    Word scales[kFactorColumns / GroupColumns];
    Word factors{};
    KT_UNROLL
    for (Index column = 0; column < kFactorColumns; column += BlockColumns) {
      Read(Block{words, column / BlockColumns * BlockBytes, source.codebook},
           Parts{&quads[column / 4], &scales[column / GroupColumns], factors});
    }
    KT_UNROLL
    for (Index block = 0; block < kFactorColumns / kPanel; ++block) {
      std::uint32_t* const to = span.codes + block * 2 * Bits * kPanel + row;
      write_plane<kLow, 0>(&quads[block * kQuadsInBlock], to);
      if constexpr (Bits > kLow) write_plane<Bits - kLow, kLow>(&quads[block * kQuadsInBlock], to);
    }
    KT_UNROLL
    for (Index group = 0; group < kFactorColumns / GroupColumns; ++group)
      write(&span.scales[group][row], scales[group]);
    write(&span.factors[row], factors);
  }
}

template <Code Kind, ScaleType Scale, int GroupColumns, int BlockBytes, auto Read>
constexpr GgufType type_of(Index entries = 0, Index entry_weights = 8) {
  constexpr int kColumns = factor_size(Scale) > 0 ? kFactorColumns : 32;
  const auto read = read_span<bits_of(Kind), GroupColumns, kColumns, BlockBytes, Read>;
  return {{Kind, Scale, 1, GroupColumns}, BlockBytes, kColumns, read, entries, entry_weights};
}

constexpr GgufKernels kTable{{
    type_of<Code::kInt8, ScaleType::kF16, 32, 34, read_q8_0>(),
    type_of<Code::kInt5, ScaleType::kF16, 32, 22, read_nibbles<5, 2>>(),
    type_of<Code::kInt4, ScaleType::kF16, 32, 18, read_nibbles<4, 2>>(),
    type_of<Code::kIq4, ScaleType::kF16, 32, 18, read_nibbles<4, 2>>(),
    type_of<Code::kFp4, ScaleType::kE8M0, 32, 17, read_nibbles<4, 1>>(),
    type_of<Code::kInt6, ScaleType::kI8, 16, 210, read_q6_k>(),
    type_of<Code::kInt5, ScaleType::kU8Pair, 32, 176, read_with_pairs<5>>(),
    type_of<Code::kInt4, ScaleType::kU8Pair, 32, 144, read_with_pairs<4>>(),
    type_of<Code::kIq4, ScaleType::kI8, 32, 136, read_iq4_xs>(),
    type_of<Code::kInt3, ScaleType::kI8, 16, 110, read_q3_k>(),
    type_of<Code::kInt2, ScaleType::kU4Pair, 16, 84, read_q2_k>(),
    type_of<Code::kInt5, ScaleType::kF16Pair, 32, 24, read_nibbles<5, 4>>(),
    type_of<Code::kInt4, ScaleType::kF16Pair, 32, 20, read_nibbles<4, 4>>(),
    type_of<Code::kInt2, ScaleType::kI8, 32, 66, read_tq2_0>(),
    type_of<Code::kInt2, ScaleType::kI8, 32, 54, read_tq1_0>(),
    type_of<Code::kIq3S, ScaleType::kOdd4, 32, 110, read_iq3_s>(512, 4),
    type_of<Code::kIq3Xxs, ScaleType::kOdd4, 32, 98, read_iq3_xxs>(256, 4),
    type_of<Code::kIq2, ScaleType::kOdd4, 16, 82, read_iq2_s>(1024),
    type_of<Code::kIq2, ScaleType::kOdd4, 16, 74, read_iq2_xs>(512),
    type_of<Code::kIq2, ScaleType::kOdd4, 32, 66, read_iq2_xxs>(256),
    type_of<Code::kInt2, ScaleType::kSignedOdd4, 8, 56, read_iq1_m>(2048),
    type_of<Code::kInt2, ScaleType::kSignedOdd4, 32, 50, read_iq1_s>(2048),
}};

}  // namespace
}  // namespace kt::vector::gguf
