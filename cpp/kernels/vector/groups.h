// The walk over blocks of codes: which scales and zero points apply, and what to prefetch.
#pragma once

#include "base/pages.h"
#include "kernels/vector/codes.h"

namespace kt::vector {
namespace {

template <int N>
KT_INLINE Words<N> load_bytes(const std::byte* from) {
  using Narrow = typename VectorOf<std::uint8_t, N>::Type;
#ifdef __AVX512F__
  if constexpr (N == 16) return bits<Words<N>>(_mm512_maskz_cvtepu8_epi32(0xffff, read<__m128i>(from)));
#endif
#ifdef __AVX2__
  if constexpr (N == 8) return bits<Words<N>>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#endif
  return __builtin_convertvector(read<Narrow>(from), Words<N>);
}

// The FP16 numbers in the low halves of the words.
template <int N>
KT_INLINE Floats<N> from_halves(Words<N> half) {
  const Words<N> magnitude = half & 0x7fff;
  const auto subnormal = bits<Words<N>>(to_floats<N>(magnitude) * 0x1p-24F);
  const Words<N> value = bits<Ints<N>>(magnitude) < 0x400 ? subnormal : (magnitude << 13) + (112 << 23);
  return bits<Floats<N>>(value | (half & 0x8000) << 16);
}

template <int N>
KT_INLINE Floats<N> load_scales(ScaleType type, const std::byte* from) {
  if (type == ScaleType::kBf16) return load<N>(reinterpret_cast<const Bf16*>(from));
  if (type == ScaleType::kF32) return read<Floats<N>>(from);
  if (type == ScaleType::kE8M0) return bits<Floats<N>>(load_bytes<N>(from) << 23);
#ifdef __AVX512F__
  if constexpr (N == 16) return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
#endif
  return from_halves<N>(widen<N>(read<Shorts<N>>(from)));
}

// The width at which a fused multiply-add is the best way to round.
#if !defined(__FMA__) || defined(__AVX512BF16__)
constexpr int kFusedLanes = 0;
#elif defined(__AVX512F__)
constexpr int kFusedLanes = 16;
#else
constexpr int kFusedLanes = 8;
#endif

template <int N>
constexpr bool kRoundsByMultiplying = N == kFusedLanes;

// One record, ready for the decoders. They hold one pointer, to a row's scale, and find the rest of the row from there.
struct alignas(kPanel * sizeof(float)) Group {
  float scales[kPanel];
  std::uint32_t zero_points[kPanel];
  float rounding[2][kPanel];  // the scales times kRounding, if a panel is wanted and kRoundsByMultiplying
  float offsets[kPanel];

  KT_INLINE void set_default_zero_points() {
    KT_UNROLL
    for (Index row = 0; row < kPanel; row += 8) write(zero_points + row, splat<Words<8>>(0x08080808U));
  }

  KT_INLINE static const std::uint32_t* zero_point_of(const float* scale) {
    return reinterpret_cast<const std::uint32_t*>(scale + kPanel);
  }
  KT_INLINE static const float* rounding_of(const float* scale, int i) { return scale + (2 + i) * kPanel; }
  KT_INLINE static const float* offset_of(const float* scale) { return scale + 4 * kPanel; }
};

constexpr float kRounding[2] = {65535, 65536};

template <int N>
struct Scale {
  Floats<N> value;
  Floats<N> rounding[2];

  // What is never used is never loaded.
  KT_INLINE static Scale of(const float* scale, const auto& get) {
    if constexpr (kRoundsByMultiplying<N>)
      return {get(scale), {get(Group::rounding_of(scale, 0)), get(Group::rounding_of(scale, 1))}};
    return {get(scale), {}};
  }

  KT_INLINE static Scale of_rows(const float* first) {
    return of(first, [](const float* values) KT_LAMBDA { return load<N>(values); });
  }

  KT_INLINE static Scale of_row(const float* scale) {
    return of(scale, [](const float* value) KT_LAMBDA { return splat<Floats<N>>(*value); });
  }
};

// A record, by its row of records and its place there.
struct RecordPlace {
  const std::byte* row = nullptr;
  Index group = 0;

  KT_INLINE bool operator==(const RecordPlace&) const = default;
  KT_INLINE const std::byte* address(const Records& records) const { return row + group * records.bytes; }
};

// Those of one span, as floats. Widening FP16 takes longer than the rest of a record, and up to 32 records share them.
template <int N>
class Factors {
 public:
  KT_INLINE void select(ScaleType type, const std::byte* stored) {
    if (stored == stored_ || factor_size(type) == 0) return;
    stored_ = stored;
    if (type == ScaleType::kE4M3) {
      // FP4's values are doubled.
      for (Index i = 0; i < kPanel; i += N) store(values_ + i, read<Floats<N>>(stored + 4 * i) * 0.5F);
      return;
    }
    for (Index i = 0; i < (is_pair(type) ? 2 : 1) * kPanel; i += N)
      store(values_ + i, load_scales<N>(ScaleType::kF16, stored + 2 * i));
  }

  KT_INLINE Floats<N> of_scales(Index row) const { return load<N>(values_ + row); }
  KT_INLINE Floats<N> of_offsets(Index row) const { return load<N>(values_ + kPanel + row); }

 private:
  alignas(kCacheLine) float values_[2 * kPanel];
  const std::byte* stored_ = nullptr;
};

template <int N>
KT_INLINE void load_group_with_offsets(const Records& records, const std::byte* record, const Factors<N>& factors,
                                       float unit, Group& group) {
  const auto each = [&](const auto& scales_and_offsets) KT_LAMBDA {
    for (Index row = 0; row < kPanel; row += N) {
      const Pair<N> both = scales_and_offsets(row);
      write(group.scales + row, both.even * unit);
      write(group.offsets + row, both.odd);
    }
  };
  const auto centred = [middle = static_cast<float>(records.middle)](Floats<N> scales)
                           KT_LAMBDA { return Pair<N>{scales, scales * middle}; };
  const auto paired = [&](Words<N> scales, Words<N> offsets, Index row) KT_LAMBDA {
    return Pair<N>{to_floats<N>(scales) * factors.of_scales(row), to_floats<N>(offsets) * factors.of_offsets(row)};
  };
  if (records.type == ScaleType::kU8Pair) {
    each([&](Index row) KT_LAMBDA {
      const Words<N> both = widen<N>(read<Shorts<N>>(record + 2 * row));
      return paired(both & 255, both >> 8, row);
    });
  } else if (records.type == ScaleType::kI8) {
    each([&](Index row) KT_LAMBDA {
      return centred(to_floats<N>((load_bytes<N>(record + row) ^ 128) - 128) * factors.of_scales(row));
    });
  } else if (records.type == ScaleType::kU4Pair) {
    each([&](Index row) KT_LAMBDA {
      const Words<N> both = load_bytes<N>(record + row);
      return paired(both & 15, both >> 4, row);
    });
  } else if (records.type == ScaleType::kE4M3) {
    each([&](Index row) KT_LAMBDA {
      return centred(Fp8Decoder<N>::top_byte(load_bytes<N>(record + row) << 24) * factors.of_scales(row));
    });
  } else if (records.type == ScaleType::kF16) {
    each([&](Index row) KT_LAMBDA { return centred(load_scales<N>(ScaleType::kF16, record + 2 * row)); });
  } else if (records.type == ScaleType::kF16Pair) {
    each([&](Index row) KT_LAMBDA {
      const auto both = read<Words<N>>(record + 4 * row);
      return Pair<N>{from_halves<N>(both), from_halves<N>(both >> 16)};
    });
  } else {
    constexpr Index kHalf = kPanel / 2;
    const bool is_signed = records.type == ScaleType::kSignedOdd4;
    const float step = is_signed ? 2 : 0.25F;
    const float least = is_signed ? -15 : 0.125F;
    const float zero_point = is_signed ? 0.875F : 0;
    each([&](Index row) KT_LAMBDA {
      const Words<N> nibbles = load_bytes<N>(record + row % kHalf) >> (row < kHalf ? 0 : 4) & 15;
      const Floats<N> scales = (to_floats<N>(nibbles) * step + least) * factors.of_scales(row);
      return Pair<N>{scales, scales * zero_point};
    });
  }
}

template <int N, bool ForPanel>
KT_INLINE void load_group(const Records& records, const std::byte* record, float unit, Group& group) {
  const ScaleType type = records.type;
  const auto put = [&group](Index row, Floats<N> scales) KT_LAMBDA {
    write(group.scales + row, scales);
    if constexpr (ForPanel && kRoundsByMultiplying<N>) {
      for (int i = 0; i < 2; ++i) write(group.rounding[i] + row, scales * kRounding[i]);
    }
  };
  if (!records.per_row) {
    const auto scale = splat<Floats<N>>(load_scales<1>(type, record)[0] * unit);
    for (Index row = 0; row < kPanel; row += N) put(row, scale);
    return;
  }
  for (Index row = 0; row < kPanel; row += N) put(row, load_scales<N>(type, record + row * size_of(type)) * unit);
  for (Index row = 0; records.zero_points && row < kPanel; row += N) {
    write(group.zero_points + row, load_bytes<N>(record + kPanel * size_of(type) + row) * 0x01010101);
  }
}

// Walks along the depth of some blocks, a stretch of one group and one block at a time. With room for more than
// one group, it keeps all that it has passed.
template <int N, bool ForPanel, Index Room = 1>
class GroupWalk {
 public:
  KT_INLINE GroupWalk(const Records& records, float unit) : records_(records), unit_(unit) {
    if constexpr (Room == 1) groups_[0].set_default_zero_points();
    record_ = {records.first, records.first_column / records.group_columns};
    left_ = first_left_ = records.group_columns - records.first_column % records.group_columns;
    first_group_ = record_.group;
    load_record();
  }

  KT_INLINE const Group& group() const { return groups_[Room > 1 ? count_ - 1 : 0]; }

  // Calls `body(depth)` for each stretch of the next block.
  template <class Body>
  KT_INLINE void for_each_stretch(const Body& body) {
    for (Index step = 0; step < kPanel;) {
      if (record_ != loaded_) load_record();
      const Index depth = lesser(left_, kPanel - step);
      body(depth);
      step += depth;
      left_ -= depth;
      if (left_ > 0) continue;
      ++record_.group;
      left_ = records_.group_columns;
    }
    if (records_.column_step > 0) return;
    record_ = {record_.row + records_.byte_step, first_group_};
    left_ = first_left_;
  }

 private:
  [[gnu::noinline]] void load_record() {
    loaded_ = {record_.row, record_.group};  // one wide load would stall on the narrow store before it
    const std::byte* const record = record_.address(records_);
    Group& group = groups_[Room > 1 ? count_++ : 0];
    if (Room > 1 && !records_.offsets) group.set_default_zero_points();
    if (!records_.offsets) return load_group<N, ForPanel>(records_, record, unit_, group);
    factors_.select(records_.type, records_.factors(record_.row, record_.group));
    load_group_with_offsets<N>(records_, record, factors_, unit_, group);
  }

  Group groups_[Room];
  Factors<N> factors_;
  Index count_ = 0;
  Records records_;
  float unit_;
  RecordPlace record_;
  RecordPlace loaded_;
  Index first_group_;  // of every block, while walking down a column of blocks
  Index left_;         // steps of the depth that `record_` still serves
  Index first_left_;
};

// Lines of kPanel words in a block.
template <class Decoder>
constexpr Index kLinesOf = kPanel / (2 * Decoder::kPairs);

}  // namespace
}  // namespace kt::vector
