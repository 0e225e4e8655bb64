// A counting sort, in parallel over blocks of tokens.
#include "moe/routing.h"

#include <algorithm>

#include "base/error.h"

namespace kt {
namespace {

// The serial step costs blocks x experts, so the blocks are few however long the batch is.
constexpr Index kMaxBlocks = 64;
constexpr Index kMinSlotsPerBlock = 2048;

}  // namespace

Routing::Routing(Runtime::Lease& lease, const View& expert_ids, const View& routing_weights, Index experts)
    : slots_(expert_ids.shape[0] * expert_ids.shape[1]),
      first_row_(experts + 1),
      table_(kColumns * slots_ * Index{sizeof(std::int32_t)}),
      weights_(slots_ * size_of(DType::kF32)) {
  const Index tokens = expert_ids.shape[0];
  const Index top_k = expert_ids.shape[1];
  const auto* ids = static_cast<const std::int64_t*>(expert_ids.data);
  const auto* weights = static_cast<const float*>(routing_weights.data);
  const Queues blocks = even_tasks(tokens, std::max(ceil_div(tokens, kMaxBlocks), ceil_div(kMinSlotsPerBlock, top_k)));
  const Index block_count = std::ssize(blocks[0]);
  // Each id is read once, into the slot's row, so a caller who changes them meanwhile cannot break the counts.
  std::int32_t* const row_of_slot = column(kRow);

  std::vector<std::int32_t> cursors(block_count * experts);
  std::vector<Index> bad_slots(block_count, kNone);
  const auto count_slots = [&](const Task& block) {
    for (Index slot = block.rows.end * top_k - 1; slot >= block.rows.begin * top_k; --slot) {
      const Index id = ids[slot];
      const bool here = id >= 0 && id < experts;
      row_of_slot[slot] = here ? static_cast<std::int32_t>(id) : kNone;
      if (here) ++cursors[block.item * experts + id];
      if (id < -1 || id > experts) bad_slots[block.item] = slot;
    }
  };
  lease.for_each("route", blocks, std::cref(count_slots),
                 bytes_per_row(top_k * Index{sizeof(*ids) + sizeof(*row_of_slot)}));
  for (const Index slot : bad_slots) {
    if (slot == kNone) continue;
    refuse("expert_ids: token ", slot / top_k, " names expert ", ids[slot], ", but this layer has experts 0 to ",
           experts - 1, " (-1 and ", experts, " mean none)");
  }

  std::int32_t rows = 0;
  for (Index expert = 0; expert < experts; ++expert) {
    for (Index block = 0; block < block_count; ++block) {
      std::int32_t& cursor = cursors[block * experts + expert];
      rows += cursor;
      cursor = rows - cursor;
    }
    first_row_[expert + 1] = rows;
  }

  std::vector<std::int32_t> token_rows(block_count * round_up(top_k, kCacheLine));
  const auto place_slots = [&](const Task& block) {
    std::int32_t* const own_rows = &token_rows[block.item * round_up(top_k, kCacheLine)];
    for (Index token = block.rows.begin; token < block.rows.end; ++token) {
      std::size_t count = 0;
      for (Index slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
        if (row_of_slot[slot] == kNone) continue;
        const std::int32_t row = cursors[block.item * experts + row_of_slot[slot]]++;
        row_of_slot[slot] = own_rows[count++] = row;
        column(kSlot)[row] = static_cast<std::int32_t>(slot);
        column(kToken)[row] = static_cast<std::int32_t>(token);
        weights_.as<float>()[row] = weights[slot];
      }
      link_rows({own_rows, count});
    }
  };
  lease.for_each("route", blocks, std::cref(place_slots), bytes_per_row(top_k * kCacheLine));
}

void Routing::link_rows(std::span<std::int32_t> rows_of_token) {
  std::ranges::sort(rows_of_token);
  std::int32_t previous = kNone;
  for (const std::int32_t row : rows_of_token) {
    column(kPrevious)[row] = previous;
    column(kNext)[row] = kNone;
    if (previous != kNone) column(kNext)[previous] = row;
    previous = row;
  }
}

}  // namespace kt
