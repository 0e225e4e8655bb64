#pragma once

#include <vector>

#include "base/view.h"
#include "runtime/runtime.h"

namespace kt {

// One row for each row of a wave, addressed by the row's number in the whole batch.
class WaveRows {
 public:
  WaveRows() = default;
  // For rows that exist for the whole batch.
  explicit WaveRows(Rows rows) : rows_(rows) {}
  WaveRows(Rows rows, const Index* first_row) : rows_(rows), first_row_(first_row) {}

  Rows from(Index row, Index column = 0) const { return rows_.from(row - *first_row_, column); }
  float* floats(Index row) const { return from(row).row<float>(0); }

 private:
  static constexpr Index kZero = 0;

  Rows rows_;
  const Index* first_row_ = &kZero;
};

// Divides the pools' scratch into the buffers of a pass. The shape alone sets how many rows they hold.
class WaveScratch {
 public:
  struct Request {
    WaveRows* buffer;
    DType type;
    Index columns;
    int pool = 0;
  };

  WaveScratch(const WaveScratch&) = delete;
  WaveScratch& operator=(const WaveScratch&) = delete;
  WaveScratch() = default;
  ~WaveScratch() = default;

  // Fills in the requests' buffers, and returns the rows that a wave may have.
  Index divide(Runtime::Lease& lease, const std::vector<Request>& requests, Index slots, Index budget);

  // Makes the buffers hold the wave that starts at `row`.
  void move_to(Index row) { first_row_ = row; }

 private:
  Index first_row_ = 0;
};

}  // namespace kt
