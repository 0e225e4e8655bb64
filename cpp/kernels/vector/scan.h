// The kernels of kernels/scan.h. A tier is a Shape of multiply.h.
#pragma once

#include "kernels/scan.h"
#include "kernels/vector/exponential.h"
#include "kernels/vector/multiply.h"

namespace kt::vector {
namespace {

using scan::Block;
using scan::NextRows;
using scan::Scaled;

// Calls `body(Lanes<vectors>, column)` on strips of at most `Most` vectors that cover the columns.
template <int N, int Most, class Body>
KT_INLINE void cover_strips(Index columns, const Body& body, Index column = 0) {
  for (; column + (Most - 1) * N < columns; column += Most * N) body(Lanes<Most>(), column);
  if constexpr (Most > 1) cover_strips<N, Most / 2>(columns, body, column);
}

// Calls `body(row, column)` for each vector.
template <int N, class Body>
KT_INLINE void for_each_vector(const Block shape, const Body& body) {
  for (Index row = 0; row < shape.rows; ++row) {
    for (Index column = 0; column < shape.columns; column += N) body(row, column);
  }
}

template <int N, int R, int V>
[[gnu::noinline]] void multiply_strip(const Block& a, const Block& b, const Block& to, const Scaled& base,
                                      NextRows& next, Tiles tiles, Index column) {
  for (Index row = tiles.row; row < tiles.row + tiles.count * R; row += R) {
    next.fetch();
    Floats<N> sums[R][V];
    const float* left[R];
    KT_UNROLL
    for (int r = 0; r < R; ++r) {
      left[r] = a.row(row + r);
      opaque(left[r]);
      KT_UNROLL
      for (int v = 0; v < V; ++v) sums[r][v] = Floats<N>{};
    }
    const float* right = b.data + column;
    const Index step = a.step;
    const Index stride = b.stride;
    const Index end = a.columns * step;
    Index k = 0;
    do {
      Floats<N> values[V];
      KT_UNROLL
      for (int v = 0; v < V; ++v) values[v] = load<N>(right + v * N);
      KT_UNROLL
      for (int r = 0; r < R; ++r) {
        const auto factor = splat<Floats<N>>(left[r][k]);
        KT_UNROLL
        for (int v = 0; v < V; ++v) multiply_add(r * V + v, sums[r][v], factor, values[v]);
      }
      right += stride;
      k += step;
      opaque(k);
    } while (k != end);
    if (base.scales != nullptr) {
      KT_UNROLL
      for (int r = 0; r < R; ++r) {
        const auto scale = splat<Floats<N>>(base.scales[(row + r) * base.step]);
        const float* from = base.block.row(row + r) + column;
        KT_UNROLL
        for (int v = 0; v < V; ++v) multiply_add(r * V + v, sums[r][v], scale, load<N>(from + v * N));
      }
    }
    const Block target = to.down(row, R).across(column, V * N);
    KT_UNROLL
    for (int r = 0; r < R; ++r) {
      KT_UNROLL
      for (int v = 0; v < V; ++v) store(target.row(r) + v * N, sums[r][v]);
    }
  }
}

template <class Tier>
void multiply_blocks(const Block& a, const Block& b, const Block& to, const Scaled& base, NextRows& next) {
  const Tiling tiling(to.rows, Tier::kRows);
  cover_strips<Tier::kLanes, Tier::kVectors>(to.columns, [&]<int V>(Lanes<V>, Index column) KT_LAMBDA {
    tiling.for_each({0, tiling.count()}, [&](Tiles tiles) KT_LAMBDA {
      with_constant<1, Tier::kRows>(tiles.height, [&]<int R>(Lanes<R>) KT_LAMBDA {
        multiply_strip<Tier::kLanes, R, V>(a, b, to, base, next, tiles, column);
      });
    });
  });
}

// Eight sums at once hide the latency of a multiply-add.
inline constexpr int kIndependentSums = 8;

template <int N>
void solve_block(const Block& given_lower, const Block& given_values) {
  const Block lower = given_lower;
  const Block values = given_values;
  cover_strips<N, kIndependentSums>(values.columns, [=]<int V>(Lanes<V>, Index column) KT_LAMBDA {
    for (Index i = 1; i < values.rows; ++i) {
      Floats<N> sums[V];
      KT_UNROLL
      for (int v = 0; v < V; ++v) sums[v] = load<N>(values.row(i) + column + v * N);
      for (Index j = 0; j < i; ++j) {
        KT_UNROLL
        for (int v = 0; v < V; ++v) sums[v] -= lower.at(i, j) * load<N>(values.row(j) + column + v * N);
      }
      KT_UNROLL
      for (int v = 0; v < V; ++v) store(values.row(i) + column + v * N, sums[v]);
    }
  });
}

template <int N>
void add_blocks(const Scaled& given_a, const Scaled& given_b, const Block& given_to) {
  const Scaled a = given_a;
  const Scaled b = given_b;
  const Block to = given_to;
  for (Index row = 0; row < to.rows; ++row) {
    const float a_scale = a.scales[row * a.step];
    const float b_scale = b.scales != nullptr ? b.scales[row * b.step] : 0;
    for (Index column = 0; column < to.columns; column += N) {
      Floats<N> sum = a_scale * load<N>(a.block.row(row) + column);
      if (b.scales != nullptr) sum += b_scale * load<N>(b.block.row(row) + column);
      store(to.row(row) + column, sum);
    }
  }
}

template <int N>
void times_blocks(const Block& a, const Block& b, const Block& to, bool accumulate) {
  for_each_vector<N>(to, [=](Index row, Index column) KT_LAMBDA {
    Floats<N> product = load<N>(a.row(row) + column) * load<N>(b.row(row) + column);
    if (accumulate) product += load<N>(to.row(row) + column);
    store(to.row(row) + column, product);
  });
}

template <int N>
KT_INLINE Floats<N> row_products(const Block& a, const Block& b, Index row) {
  Floats<N> sum{};
  cover_strips<N, kIndependentSums>(a.columns, [&]<int V>(Lanes<V>, Index column) KT_LAMBDA {
    KT_UNROLL
    for (int v = 0; v < V; ++v) sum += load<N>(a.row(row) + column + v * N) * load<N>(b.row(row) + column + v * N);
  });
  return sum;
}

template <int N>
void dot_block_rows(const Block& a, const Block& b, float* to) {
  for (Index row = 0; row < a.rows; ++row) to[row] = sum_lanes<N>(row_products<N>(a, b, row));
}

template <int N>
float dot_blocks(const Block& a, const Block& b) {
  Floats<N> sum{};
  for (Index row = 0; row < a.rows; ++row) sum += row_products<N>(a, b, row);
  return sum_lanes<N>(sum);
}

template <int N>
void filter_rows(const Block& given_from, const Block& given_taps, const Block& given_to) {
  const Block from = given_from;
  const Block taps = given_taps;
  const Block to = given_to;
  cover_strips<N, kIndependentSums>(to.columns, [=]<int V>(Lanes<V>, Index column) KT_LAMBDA {
    for (Index row = 0; row < to.rows; ++row) {
      Floats<N> sums[V];
      KT_UNROLL
      for (int v = 0; v < V; ++v) sums[v] = Floats<N>{};
      for (Index tap = 0; tap < taps.rows; ++tap) {
        KT_UNROLL
        for (int v = 0; v < V; ++v) {
          sums[v] += load<N>(taps.row(tap) + column + v * N) * load<N>(from.row(row + tap) + column + v * N);
        }
      }
      KT_UNROLL
      for (int v = 0; v < V; ++v) store(to.row(row) + column + v * N, sums[v]);
    }
  });
}

template <int N>
void activate_block(scan::Gate gate, const Block& values, const Block& derivatives) {
  const bool silu = gate == scan::Gate::kSilu;
  for_each_vector<N>(values, [=](Index row, Index column) KT_LAMBDA {
    const Floats<N> x = load<N>(values.row(row) + column);
    const Floats<N> s = sigmoid(x);
    store(values.row(row) + column, silu ? x * s : s);
    if (derivatives.data != nullptr) store(derivatives.row(row) + column, s * (silu ? 1 + x * (1 - s) : 1 - s));
  });
}

template <int N>
void softplus_block(const Block& values, const Block& derivatives) {
  for_each_vector<N>(values, [=](Index row, Index column) KT_LAMBDA {
    const Floats<N> x = load<N>(values.row(row) + column);
    const Floats<N> small = power_of_two((x > 0 ? -x : x) * kLog2E);
    // log(1 + small) is 2 artanh(z), and z is at most a third.
    const Floats<N> z = small / (2 + small);
    const Floats<N> zz = z * z;
    const Floats<N> series = 2 + zz * (2.0F / 3 + zz * (2.0F / 5 + zz * (2.0F / 7 + zz * (2.0F / 9 + zz * 0.2F))));
    store(values.row(row) + column, (x > 0 ? x : Floats<N>{}) + z * series);
    if (derivatives.data != nullptr) {
      store(derivatives.row(row) + column, (x > 0 ? splat<Floats<N>>(1.0F) : small) / (1 + small));
    }
  });
}

template <int N>
void exponentiate_block(const Block& values) {
  for_each_vector<N>(values, [=](Index row, Index column) KT_LAMBDA {
    store(values.row(row) + column, power_of_two(load<N>(values.row(row) + column) * kLog2E));
  });
}

template <int N>
void decayed_dots(const Block& given_probes, const Block& given_decays, const Block& given_decayed,
                  const Block& given_to) {
  const Block probes = given_probes;
  const Block decays = given_decays;
  const Block decayed = given_decayed;
  const Block to = given_to;
  const Index n = decayed.rows;
  for (Index i = 0; i < n; ++i) {
    const float* const query = probes.row(i);
    const float* const key = probes.row(n + i);
    cover_strips<1, kIndependentSums / 2>(i, [=]<int R>(Lanes<R>, Index j) KT_LAMBDA {
      Floats<N> sums[2][R]{};
      for (Index column = 0; column < decayed.columns; column += N) {
        const Floats<N> decay = load<N>(decays.row(i) + column);
        const Floats<N> q = load<N>(query + column);
        const Floats<N> k = load<N>(key + column);
        KT_UNROLL
        for (int r = 0; r < R; ++r) {
          const Floats<N> w = decay * load<N>(decayed.row(j + r) + column);
          store(decayed.row(j + r) + column, w);
          sums[0][r] += q * w;
          sums[1][r] += k * w;
        }
      }
      KT_UNROLL
      for (int r = 0; r < R; ++r) {
        to.row(i)[j + r] = sum_lanes<N>(sums[0][r]);
        to.row(n + i)[j + r] = sum_lanes<N>(sums[1][r]);
      }
    });
    Floats<N> own[2]{};
    for (Index column = 0; column < decayed.columns; column += N) {
      const Floats<N> k = load<N>(key + column);
      store(decayed.row(i) + column, k);
      own[0] += load<N>(query + column) * k;
      own[1] += k * k;
    }
    to.row(i)[i] = sum_lanes<N>(own[0]);
    to.row(n + i)[i] = sum_lanes<N>(own[1]);
  }
}

template <int N>
void decayed_multiply(const Block& given_lower, const Block& given_b, const Block& given_decays,
                      const Block& given_to) {
  const Block lower = given_lower;
  const Block b = given_b;
  const Block decays = given_decays;
  const Block to = given_to;
  cover_strips<N, kIndependentSums>(to.columns, [=]<int V>(Lanes<V>, Index column) KT_LAMBDA {
    for (Index i = 1; i < to.rows; ++i) {
      Floats<N> sums[V]{};
      for (Index j = 0; j < i; ++j) {
        KT_UNROLL
        for (int v = 0; v < V; ++v) {
          sums[v] += lower.at(i, j) * load<N>(b.row(j) + column + v * N);
          sums[v] *= load<N>(decays.row(j) + column + v * N);
        }
      }
      KT_UNROLL
      for (int v = 0; v < V; ++v) store(to.row(i) + column + v * N, load<N>(to.row(i) + column + v * N) + sums[v]);
    }
  });
}

template <class Tier, int N = Tier::kLanes>
constexpr scan::Algebra kAlgebra{
    .multiply = multiply_blocks<Tier>,
    .solve = solve_block<N>,
    .add = add_blocks<N>,
    .times = times_blocks<N>,
    .dots = dot_block_rows<N>,
    .dot = dot_blocks<N>,
    .filter = filter_rows<N>,
    .activate = activate_block<N>,
    .softplus = softplus_block<N>,
    .exponentiate = exponentiate_block<N>,
    .decayed_dots = decayed_dots<N>,
    .decayed_multiply = decayed_multiply<N>,
};

}  // namespace
}  // namespace kt::vector
