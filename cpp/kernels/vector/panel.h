// Writing a panel of either type. In both, two steps of the depth take kPanelRow elements.
#pragma once

#include "kernels/table.h"
#include "kernels/vector/simd.h"

namespace kt::vector {
namespace {

constexpr Index kPanelRow = 2 * kPanel;

// Elements from one column of a panel to the next.
template <class T>
constexpr Index kColumnStep = std::is_same_v<T, Bf16> ? 2 : 1;

// Two steps of the depth, with a lane for each column.
template <int N>
struct Pair {
  Floats<N> even;
  Floats<N> odd;
};

template <int N>
KT_INLINE Pair<N> split(Words<N> pairs) {
  return {bits<Floats<N>>(pairs << 16), bits<Floats<N>>(pairs & 0xffff0000)};
}

template <int N>
KT_INLINE void put(float* to, const Pair<N>& pair) {
  write(to, pair.even);
  write(to + kPanel, pair.odd);
}

// These take a vector of BF16 pairs.
template <int N>
KT_INLINE void put(Bf16* to, Words<N> pairs) {
  write(to, pairs);
}

template <int N>
KT_INLINE void put(float* to, Words<N> pairs) {
  put<N>(to, split<N>(pairs));
}

// Kernels write blocks to a sink: each goes to `block()`, and `next()` follows it. This one keeps them, as a panel.
struct PanelSink {
  using Element = Bf16;

  Bf16* panel;

  KT_INLINE Bf16* block() const { return panel; }
  KT_INLINE void next() { panel += kBlockElements; }
};

}  // namespace
}  // namespace kt::vector
