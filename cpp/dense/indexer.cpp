#include "dense/indexer.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <numeric>

#include "dense/tensors.h"
#include "gemm/gemm.h"
#include "kernels/dense.h"

namespace kt {
namespace {

// These are in the order of the floats, and unlike those they have an order even with a NaN among them.
std::uint32_t rank_of(float score) {
  const auto bits = std::bit_cast<std::uint32_t>(score);
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
}

// The least of the `count` highest ranks, and how many of those equal it. It finds one byte after the other, and keeps
// the ranks that begin so. No branch depends on them, which makes it several times as fast as std::nth_element.
std::pair<std::uint32_t, Index> find_cut(std::span<std::uint32_t> ranks, Index count) {
  for (int shift = 24; shift >= 0 && ranks.size() > 1; shift -= 8) {
    // Neighbours often have the same byte, and would wait for each other's count.
    std::array<std::array<std::int32_t, 256>, 2> counts{};
    for (std::size_t i = 0; i < ranks.size(); ++i) ++counts[i % 2][ranks[i] >> shift & 255];
    std::uint32_t byte = 255;
    for (; counts[0][byte] + counts[1][byte] < count; --byte) count -= counts[0][byte] + counts[1][byte];
    std::size_t kept = 0;
    for (const std::uint32_t rank : ranks) {
      ranks[kept] = rank;
      kept += (rank >> shift & 255) == byte;
    }
    ranks = ranks.first(kept);
  }
  return {ranks[0], count};
}

// `span` has more keys than `chosen` has room for, and `ranks` has room for all of them.
void choose(const float* scores, Range span, std::uint32_t* ranks, std::span<std::int32_t> chosen) {
  const Index budget = std::ssize(chosen);
  std::transform(scores + span.begin, scores + span.end, ranks, rank_of);
  auto [least, ties] = find_cut({ranks, static_cast<std::size_t>(span.size())}, budget);
  for (Index key = span.begin, count = 0; count < budget; ++key) {
    const std::uint32_t rank = rank_of(scores[key]);
    chosen[count] = static_cast<std::int32_t>(key);
    count += rank > least;
    if (rank == least) count += ties-- > 0;
  }
}

class KeySelection {
 public:
  KeySelection(const Kernels& kernels, const Indexer& indexer, const View& selected)
      : kernels_(kernels),
        indexer_(indexer),
        selected_(static_cast<std::int32_t*>(selected.data)),
        budget_(selected.shape[2] / Index{sizeof(std::int32_t)}) {
    require(batch_ > 0 && length_ > 0 && heads_ > 0 && width_ > 0 && key_count_ > 0 && budget_ > 0,
            "an indexer needs queries, keys and a budget");
    require(key_count_ < INT32_MAX, "an indexer cannot number ", key_count_, " keys");
    require_dense("queries", indexer.queries, DType::kBf16, {batch_ * length_, heads_, width_});
    require_dense("keys", indexer.keys, DType::kBf16, {batch_, key_count_, width_});
    require_dense("weights", indexer.weights, DType::kF32, {batch_ * length_, heads_});
    require_dense("spans", indexer.spans, DType::kI64, {batch_, length_, 2});
    require_dense("selected", selected, DType::kU8, {batch_, length_, budget_ * Index{sizeof(std::int32_t)}});
    for (Index query = 0; query < batch_ * length_; ++query) {
      const Range span = span_of(query);
      require(span.begin >= 0 && span.size() >= 0 && span.end <= key_count_, "a span must lie among the keys");
    }
  }

  void run(Runtime& runtime) const {
    const Index queries_per_task = std::clamp<Index>(kRowBlock / heads_, 1, kPanel);
    const Matrix layout = Matrix::packed({}, key_count_, width_);
    // Each thread, and the caller's, has a row for each query's scores, and one for ranks.
    const Index thread_bytes = (queries_per_task + 1) * padded_keys_ * size_of(DType::kF32);
    Runtime::Lease lease(runtime);
    std::byte* const scratch =
        lease.scratch(kAllPools, layout.bytes() + (std::ssize(lease.plan().threads) + 1) * thread_bytes);
    const Matrix keys = layout.at(scratch);
    for (Index sequence = 0; sequence < batch_; ++sequence) {
      lease.for_each("indexer", even_tasks(key_count_, kPanel), [&](const Task& task) {
        kernels_.pack_columns({indexer_.keys.matrix(sequence).from(task.rows.begin), width_, task.rows.size(),
                               reinterpret_cast<Bf16*>(keys.block(task.item, 0)), round_up(width_, kPanel), kPanel});
      });
      Queues queues = even_tasks(length_, queries_per_task);
      std::ranges::reverse(queues[0]);  // under a causal mask, the longest first
      std::atomic<Index> threads = 0;
      lease.run("indexer", queues, [&](Worker& worker) {
        auto* const ranks = reinterpret_cast<std::uint32_t*>(scratch + layout.bytes() + threads++ * thread_bytes);
        const Rows scores{ranks + padded_keys_, DType::kF32, padded_keys_};
        Gemm gemm(kernels_, worker);
        while (const Task* task = worker.tasks.take()) {
          const Range queries{sequence * length_ + task->rows.begin, sequence * length_ + task->rows.end};
          score(gemm, keys, queries, scores);
          for (Index i = 0; i < queries.size(); ++i) select(queries.begin + i, scores.row<float>(i), ranks);
        }
      });
    }
  }

 private:
  Range span_of(Index query) const {
    const Index* ends = static_cast<const Index*>(indexer_.spans.data) + 2 * query;
    return {ends[0], ends[1]};
  }

  // Only as far as some query has to drop keys.
  void score(Gemm& gemm, const Matrix& keys, Range queries, Rows scores) const {
    Range panels{padded_keys_, 0};
    for (Index query = queries.begin; query < queries.end; ++query) {
      if (const Range span = span_of(query); span.size() > budget_)
        panels = {lesser(panels.begin, span.begin / kPanel), std::max(panels.end, ceil_div(span.end, kPanel))};
    }
    if (panels.size() <= 0) return;
    for (Index i = 0; i < queries.size(); ++i)
      std::fill_n(scores.row<float>(i) + panels.begin * kPanel, panels.size() * kPanel, 0.0F);

    // The product has a row for each head of each query.
    const float* const weights = indexer_.weights.rows().row<float>(queries.begin);
    const auto add_heads = [&](const Tile& tile) {
      for (Range rows{0, tile.rows.begin}; rows.end < tile.rows.end;) {
        rows = {rows.end, lesser(round_up(rows.end + 1, heads_), tile.rows.end)};
        kernels_.dense->add_rectified(tile.sums[0].row<float>(rows.begin - tile.rows.begin), rows.size(),
                                      weights + rows.begin,
                                      scores.row<float>(rows.begin / heads_) + tile.panel * kPanel);
      }
    };
    const Term term = x_wt({indexer_.queries.matrix(queries.begin).data, DType::kBf16, width_}, keys);
    gemm.run({.terms = {&term, 1},
              .rows = queries.size() * heads_,
              .width = padded_keys_,
              .panels = panels,
              .all_rows = std::max(kRowBlock, queries.size() * heads_),
              .epilogue = std::cref(add_heads)});
  }

  void select(Index query, const float* scores, std::uint32_t* ranks) const {
    const std::span chosen(selected_ + query * budget_, budget_);
    const Range span = span_of(query);
    if (span.size() > budget_) return choose(scores, span, ranks, chosen);
    std::iota(chosen.begin(), chosen.begin() + span.size(), static_cast<std::int32_t>(span.begin));
    std::ranges::fill(chosen.subspan(span.size()), -1);
  }

  const Kernels& kernels_;
  const Indexer& indexer_;
  std::int32_t* const selected_;
  const Index budget_;
  const Index batch_ = indexer_.spans.shape[0];
  const Index length_ = indexer_.spans.shape[1];
  const Index heads_ = indexer_.queries.shape[1];
  const Index width_ = indexer_.queries.shape[2];
  const Index key_count_ = indexer_.keys.shape[1];
  const Index padded_keys_ = round_up(key_count_, kPanel);
};

}  // namespace

void select_keys(Runtime& runtime, const Kernels& kernels, const Indexer& indexer, const View& selected) {
  KeySelection(kernels, indexer, selected).run(runtime);
}

}  // namespace kt
