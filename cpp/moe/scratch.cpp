#include "moe/scratch.h"

#include <algorithm>

#include "moe/schedule.h"

namespace kt {
namespace {

Index row_bytes(const WaveScratch::Request& request) {
  return request.columns == 0 ? 0 : odd_lines(request.columns * size_of(request.type));
}

}  // namespace

Index WaveScratch::divide(Runtime::Lease& lease, const std::vector<Request>& requests, Index slots, Index budget) {
  std::vector<Index> bytes_per_row(lease.plan().pools.size());
  for (const Request& request : requests) bytes_per_row[request.pool] += row_bytes(request);
  const Index fitting = budget / std::ranges::max(bytes_per_row);
  const Index capacity = lesser(slots, std::max(fitting, kRowBlock));

  std::vector<std::byte*> next(bytes_per_row.size());
  for (int pool = 0; pool < std::ssize(next); ++pool) next[pool] = lease.scratch(pool, bytes_per_row[pool] * capacity);
  for (const Request& request : requests) {
    *request.buffer = {{next[request.pool], request.type, row_bytes(request) / size_of(request.type)}, &first_row_};
    next[request.pool] += row_bytes(request) * capacity;
  }
  return capacity;
}

}  // namespace kt
