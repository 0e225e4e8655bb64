// Copying, masking and summing plain rows.
#pragma once

#include "kernels/table.h"
#include "kernels/vector/simd.h"

namespace kt::vector {
namespace {

template <class Body>
KT_INLINE void with_types(Rows from, Rows to, const Body& body) {
  with_type(from.type,
            [&](auto source) KT_LAMBDA { with_type(to.type, [&](auto target) KT_LAMBDA { body(source, target); }); });
}

template <int N>
void copy(Rows from, Rows to, Index rows, Index columns, Index padded_columns, float scale) {
  with_types(from, to, [&]<class From, class To>(From, To) KT_LAMBDA {
    for (Index row = 0; row < rows; ++row) {
      const From* source = from.row<From>(row);
      To* target = to.row<To>(row);
      if (std::is_same_v<From, To> && scale == 1) {
        __builtin_memcpy(target, source, columns * sizeof(To));
      } else {
        cover<N>({0, columns}, [=]<int L>(Lanes<L>, Index column)
                                   KT_LAMBDA { store_flushing(target + column, load<L>(source + column) * scale); });
      }
      if (padded_columns > columns) __builtin_memset(target + columns, 0, (padded_columns - columns) * sizeof(To));
    }
  });
}

template <int N>
void transpose(Rows from, Rows to, Index rows, Index columns) {
  with_types(from, to, [&]<class From, class To>(From, To) KT_LAMBDA {
    cover_squares<N>({0, rows}, {0, columns}, [=]<int L>(Lanes<L>, Index row, Index column) KT_LAMBDA {
      Floats<L> square[L];
      KT_UNROLL
      for (int i = 0; i < L; ++i) square[i] = load<L>(from.row<From>(row + i) + column);
      transpose_square(square);
      KT_UNROLL
      for (int i = 0; i < L; ++i) store_flushing(to.row<To>(column + i) + row, square[i]);
    });
  });
}

// MurmurHash3's finaliser, on a Weyl sequence that starts at the row's key.
template <int N>
KT_INLINE Words<N> hash_columns(std::uint32_t key, Index first_column) {
  static constexpr std::uint32_t kLaneNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Words<N> hash = (read<Words<N>>(kLaneNumbers) + static_cast<std::uint32_t>(first_column)) * 0x9e3779b9 + key;
  hash = (hash ^ hash >> 16) * 0x85ebca6b;
  hash = (hash ^ hash >> 13) * 0xc2b2ae35;
  return hash ^ hash >> 16;
}

template <int N>
void drop(Rows values, Index rows, Index columns, const DropMask& mask) {
  with_type(values.type, [&]<class T>(T) KT_LAMBDA {
    for (Index row = 0; row < rows; ++row) {
      T* at = values.row<T>(row);
      cover<N>({0, columns}, [=, key = mask.row_keys[row]]<int L>(Lanes<L>, Index column) KT_LAMBDA {
        const Words<L> hash = hash_columns<L>(key, mask.first_column + column);
        store(at + column, hash < mask.threshold ? Floats<L>{} : load<L>(at + column));
      });
    }
  });
}

template <int N>
void sum_rows(const float* const* rows, const float* weights, Index count, Index columns, Rows to) {
  with_type(to.type, [&]<class T>(T) KT_LAMBDA {
    T* target = to.row<T>(0);
    const auto sum_vectors = [=]<int L, int Count>(Lanes<L>, Lanes<Count>, Index column) KT_LAMBDA {
      Floats<L> sums[Count] = {};
      for (Index i = 0; i < count; ++i) {
        KT_UNROLL
        for (Index v = 0; v < Count; ++v) sums[v] += load<L>(rows[i] + column + v * L) * weights[i];
      }
      KT_UNROLL
      for (Index v = 0; v < Count; ++v) store(target + column + v * L, sums[v]);
    };
    constexpr int kTogether = 4;
    Range rest{0, columns};
    for (; rest.size() >= Index{kTogether} * N; rest.begin += Index{kTogether} * N) {
      sum_vectors(Lanes<N>(), Lanes<kTogether>(), rest.begin);
    }
    cover<N>(rest, [&](auto lanes, Index column) KT_LAMBDA { sum_vectors(lanes, Lanes<1>(), column); });
  });
}

}  // namespace
}  // namespace kt::vector
