// Packing in small tiles, for a product to do between its own instructions.
//
// A band is 16 inputs of a block's 64 rows, and a tile an eighth of that: four cache lines of the panel. A packer has:
//
//   kLines                  the lines of weights in a tile
//   select(weights, panel)  gets ready for some blocks
//   with_band(n, body)      calls `body(pack)`, and each `pack()` packs the next tile of band n. It needs few
//   registers.
#pragma once

#include "kernels/vector/decode.h"

namespace kt::vector {
namespace {

constexpr Index kBandColumns = kPanel / kBands;
static_assert(kBandColumns == kPipelinedGroupMultiple);
constexpr std::size_t kMaxBands = kMaxPipelinedStep / kBandColumns;

// Bands are unsigned, so that this is a shift.
KT_INLINE Index block_of(std::size_t band) { return static_cast<Index>(band / kBands); }

template <int N>
class TransposingPacker {
 public:
  static constexpr Index kLines = 4;

  KT_INLINE void select(const CodedBlocks& weights, Bf16* panel) {
    blocks_ = weights.blocks;
    panel_ = panel;
  }

  KT_INLINE void with_band(std::size_t band, const auto& body) const {
    const Bf16* from = blocks_.at<Bf16>(block_of(band)) + band % kBands * kBandElements;
    Bf16* to = panel_ + band / kBands * kBlockElements + band % kBands * kLineElements;
    body([&]() KT_LAMBDA {
      transpose_tile<N>(from, to);
      to_next_tile(from, to);
    });
  }

 private:
  Blocks blocks_;
  Bf16* panel_ = nullptr;
};

template <bool Twice, int Quad>
constexpr int picked_quads(int lane) {
  return (Twice ? lane / 8 : lane / 4) * 8 + 4 * Quad + lane % 4;
}

struct TwoQuads {
  Words<16> first;
  Words<16> second;
};

// What `read_quads` gives for eight rows, in fewer instructions.
template <bool Twice>
KT_INLINE TwoQuads read_two_quads(const std::uint32_t* words) {
  const auto lines = [words](Index first) KT_LAMBDA {
    const auto* from = reinterpret_cast<const Bf16*>(words + first * kPanel);
    return bits<Words<16>>(read_halves<16>(from, from + kPanelRow));
  };
  const Words<16> lower = lines(0);
  const Words<16> upper = Twice ? lower : lines(2);
  return {shuffle<picked_quads<Twice, 0>>(lower, upper), shuffle<picked_quads<Twice, 1>>(lower, upper)};
}

// Calls `body(band, record)` for each band of some blocks, whose groups must be whole bands.
template <bool Transposed>
KT_INLINE void for_each_band(const CodedBlocks& weights, const auto& body) {
  if (weights.blocks.count == 0) return;
  const Records& records = weights.records;
  const Index first_group = records.first_column / records.group_columns;
  RecordPlace record;
  Index left = 0;
  for (Index band = 0; band < kBands * weights.blocks.count; ++band, left -= kBandColumns) {
    if (band == 0 || (Transposed && band % kBands == 0)) {
      record = {records.first + band / kBands * records.byte_step, first_group};
      left = (first_group + 1) * records.group_columns - records.first_column;
    } else if (left == 0) {
      ++record.group;
      left = records.group_columns;
    }
    body(band, record);
  }
}

template <bool Transposed>
KT_INLINE Bf16* first_tile_of(Bf16* panel, std::size_t band) {
  return panel + band / kBands * kBlockElements + band % kBands * (Transposed ? kLineElements : kBandElements);
}

template <int N, class Decoder, bool Transposed>
class DecodingPacker {
 public:
  static constexpr Index kLines = 4 / Decoder::kPairs;

  KT_INLINE void select(const CodedBlocks& weights, Bf16* panel) {
    weights_ = weights;
    panel_ = panel;
    const Records& records = weights_.records;
    const std::size_t capacity = kBands * weights.blocks.count > 8 ? kMaxBands : 8;
    for_each_band<Transposed>(weights_, [&](Index band, RecordPlace place) KT_LAMBDA {
      const std::byte* const record = place.address(records);
      if (record != loaded_ || slot_ >= capacity) {
        slot_ = (slot_ + 1) & (capacity - 1);
        load_group<N, true>(records, loaded_ = record, Decoder::kUnit, groups_[slot_]);
        if (std::is_same_v<Decoder, Int4Decoder<N>> && !records.zero_points) groups_[slot_].set_default_zero_points();
      }
      group_of_band_[band] = &groups_[slot_];
    });
  }

  KT_INLINE void with_band(std::size_t band, const auto& body) const {
    constexpr Index kPairs = Decoder::kPairs;
    const std::uint32_t* words = weights_.words(block_of(band)) + band % kBands * kBandColumns / (2 * kPairs) * kPanel;
    Bf16* to = first_tile_of<Transposed>(panel_, band);
    const Group& group = *group_of_band_[band];
    const float* scales = group.scales;
    with_scaling<N, Bf16, Decoder>(weights_.records, group, [&](const auto& to_pairs) KT_LAMBDA {
      body([&]() KT_LAMBDA {
        if constexpr (Transposed) {
          const auto [first, second] = read_two_quads<kPairs == 4>(words);
          transpose_quad<N, Decoder>(first, QuadScales<N>::of(scales), to, to_pairs);
          transpose_quad<N, Decoder>(second, QuadScales<N>::of(scales + 4), to + 4 * kPanel, to_pairs);
          words += 8;
          scales += 8;
          to += 8 * kPanel;
        } else {
          KT_UNROLL
          for (Index line = 0; line < kLines; ++line) {
            decode_vector<N, Decoder>(words + line * N, scales + line * N, Scale<N>::of_rows(scales + line * N),
                                      to + 2 * line * N, to_pairs);
          }
          words += kLines * N;
          scales += kLines * N;
          to += 2 * kLines * N;
          if (reinterpret_cast<std::uintptr_t>(scales) % sizeof(Group::scales) == 0) {
            scales -= kPanel;
            to += (kPairs - 1) * kPanelRow;
          }
        }
        opaque(words, scales, to);
      });
    });
  }

 private:
  static_assert(N == kWordsInLine);

  Group groups_[kMaxBands];
  const Group* group_of_band_[kMaxBands];
  CodedBlocks weights_;
  Bf16* panel_ = nullptr;
  const std::byte* loaded_ = nullptr;
  std::size_t slot_ = 0;
};

// These formats have many small scales. A band converts its own as it begins, which the products hide, into one group,
// which stays in L1.
template <int N, class Decoder, bool Transposed>
  requires kDecodesPlanes<Decoder>
class DecodingPacker<N, Decoder, Transposed> {
 public:
  static constexpr Index kLines = 4 / Decoder::kPairs;

  KT_INLINE void select(const CodedBlocks& weights, Bf16* panel) {
    weights_ = weights;
    panel_ = panel;
    const Records& records = weights_.records;
    RecordPlace last;
    for_each_band<Transposed>(weights_, [&](Index band, RecordPlace place) KT_LAMBDA {
      sources_[band] = {place == last ? nullptr : place.address(records), records.factors(place.row, place.group)};
      last = place;
    });
  }

  KT_INLINE void with_band(std::size_t band, const auto& body) const {
    const auto* words = weights_.words(block_of(band));
    const Line* line = lines_of(weights_.code) + band % kBands * (kBandColumns / kLineInputs);
    if (const Source& source = sources_[band]; source.record != nullptr) {
      factors_.select(weights_.records.type, source.factors);
      load_group_with_offsets<N>(weights_.records, source.record, factors_, Decoder::kUnit, group_);
    }
    const float* scales = group_.scales;
    Bf16* to = first_tile_of<Transposed>(panel_, band);
    body([&]() KT_LAMBDA {
      if constexpr (Transposed) {
        transpose_lines<N, Decoder>(words, line, scales, to);
        transpose_lines<N, Decoder>(words + 4, line, scales + 4, to + 4 * kPanel);
        words += 8;
        scales += 8;
        to += 8 * kPanel;
      } else {
        decode_line<N, Decoder>(words, *line, scales, to);
        words += N;
        scales += N;
        to += 2 * N;
        if (reinterpret_cast<std::uintptr_t>(scales) % sizeof(Group::scales) == 0) {
          words -= kPanel;
          scales -= kPanel;
          to += 3 * kPanelRow;
          ++line;
        }
      }
      opaque(words, scales, to, line);
    });
  }

 private:
  struct Source {
    const std::byte* record;  // null if it is that of the band before
    const std::byte* factors;
  };

  mutable Group group_;
  mutable Factors<N> factors_;
  Source sources_[kMaxBands];
  CodedBlocks weights_;
  Bf16* panel_ = nullptr;
};

}  // namespace
}  // namespace kt::vector
