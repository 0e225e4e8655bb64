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

template <int N>
class TransposingPacker {
 public:
  static constexpr Index kLines = 4;

  KT_INLINE void select(const CodedBlocks& weights, Bf16* panel) {
    blocks_ = weights.blocks;
    panel_ = panel;
  }

  KT_INLINE void with_band(std::size_t band, const auto& body) const {
    const Bf16* from =
        reinterpret_cast<const Bf16*>(blocks_.first + band / kBands * blocks_.stride) + band % kBands * kBandElements;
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
struct PickQuads {
  static constexpr int of(int lane) { return (Twice ? lane / 8 : lane / 4) * 8 + 4 * Quad + lane % 4; }
};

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
  return {shuffle<PickQuads<Twice, 0>>(lower, upper), shuffle<PickQuads<Twice, 1>>(lower, upper)};
}

// For groups that are whole bands.
template <int N, class Decoder, bool Transposed>
class DecodingPacker {
 public:
  static constexpr Index kLines = 4 / Decoder::kPairs;

  KT_INLINE void select(const CodedBlocks& weights, Bf16* panel) {
    weights_ = weights;
    panel_ = panel;
    const Records& records = weights_.records;
    const std::size_t capacity = kBands * weights.blocks.count > 8 ? kMaxBands : 8;
    const std::byte* record = nullptr;
    Index left = 0;
    for (Index band = 0; band < kBands * weights.blocks.count; ++band, left -= kBandColumns) {
      if (band == 0 || (Transposed && band % kBands == 0)) {
        record = records.at(0) + band / kBands * records.byte_step;
        left = records.group_columns - records.first_column % records.group_columns;
      } else if (left == 0) {
        record += records.bytes;
        left = records.group_columns;
      }
      if (record != loaded_ || slot_ >= capacity) {
        slot_ = (slot_ + 1) & (capacity - 1);
        load_group<N, true>(records, loaded_ = record, Decoder::kUnit, groups_[slot_]);
        if (std::is_same_v<Decoder, Int4Decoder<N>> && !records.zero_points) groups_[slot_].set_default_zero_points();
      }
      group_of_band_[band] = &groups_[slot_];
    }
  }

  KT_INLINE void with_band(std::size_t band, const auto& body) const {
    constexpr Index kPairs = Decoder::kPairs;
    const Blocks& blocks = weights_.blocks;
    const std::uint32_t* words = reinterpret_cast<const std::uint32_t*>(blocks.first + band / kBands * blocks.stride) +
                                 band % kBands * kBandColumns / (2 * kPairs) * kPanel;
    Bf16* to = panel_ + band / kBands * kBlockElements + band % kBands * (Transposed ? kLineElements : kBandElements);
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
        opaque(words);
        opaque(scales);
        opaque(to);
      });
    });
  }

 private:
  static_assert(N == kWordsInLine);
  static constexpr std::size_t kMaxBands = kMaxPipelinedStep / kBandColumns;

  Group groups_[kMaxBands];
  const Group* group_of_band_[kMaxBands];
  CodedBlocks weights_;
  Bf16* panel_ = nullptr;
  const std::byte* loaded_ = nullptr;
  std::size_t slot_ = 0;
};

}  // namespace
}  // namespace kt::vector
