#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/buffer.h"
#include "base/view.h"
#include "runtime/runtime.h"

namespace kt {

// A slot is one (token, choice) of the router, numbered token * top_k + choice. Each slot that names an expert of this
// layer becomes a row; rows are sorted by expert, then by slot.
class Routing {
 public:
  static constexpr std::int32_t kNone = -1;

  // Throws if an id is out of range, naming the token.
  Routing(Runtime::Lease& lease, const View& expert_ids, const View& routing_weights, Index experts);

  Index slots() const { return slots_; }
  Index rows() const { return first_row_.back(); }
  Range rows_of_expert(Index expert) const { return {first_row_[expert], first_row_[expert + 1]}; }
  // experts + 1 ascending offsets.
  std::span<const Index> first_row_of_expert() const { return first_row_; }

  const std::int32_t* slot_of_row() const { return column(kSlot); }
  const std::int32_t* token_of_row() const { return column(kToken); }
  const float* weight_of_row() const { return weights_.as<float>(); }
  // A token's rows form a list, in expert order, with kNone at both ends.
  const std::int32_t* previous_row() const { return column(kPrevious); }
  const std::int32_t* next_row() const { return column(kNext); }
  // kNone for a slot that is not here.
  const std::int32_t* row_of_slot() const { return column(kRow); }

 private:
  static constexpr Index kSlot = 0, kToken = 1, kPrevious = 2, kNext = 3, kRow = 4, kColumns = 5;

  std::int32_t* column(Index which) const { return table_.as<std::int32_t>() + which * slots_; }
  void link_rows(std::span<std::int32_t> rows_of_token);

  Index slots_;
  std::vector<Index> first_row_;
  Buffer table_;
  Buffer weights_;
};

}  // namespace kt
