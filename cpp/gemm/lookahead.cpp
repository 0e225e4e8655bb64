#include "gemm/lookahead.h"

#include "base/pages.h"

namespace kt {
namespace {

void prefetch_bytes(const std::byte* first, const std::byte* end) {
  for (; first < end; first += kCacheLine) prefetch_to_l2(first);
  prefetch_to_l2(end - 1);
}

}  // namespace

void prefetch_scales(const CodedBlocks& coded) {
  const Records& records = coded.records;
  const Index count = coded.blocks.count;
  if (coded.code == Code::kBf16) return;
  const bool along_row = records.column_step > 0;
  const Index first = records.first_column / records.group_columns;
  const Index last = (records.first_column + (along_row ? count : 1) * kPanel - 1) / records.group_columns;
  for (Index block = 0; records.column_groups == nullptr && block < (along_row ? 1 : count); ++block) {
    const std::byte* const row = records.first + block * records.byte_step;
    prefetch_bytes(row + first * records.bytes, row + (last + 1) * records.bytes);
    if (const Index size = factor_size(records.type); size > 0)
      prefetch_bytes(records.factors(row, first), records.factors(row, last) + kPanel * size);
  }
}

void enqueue(LineQueue& queue, const Submatrix& part) {
  const Rows& rows = part.rows;
  const Index stride = rows.stride * size_of(rows.type);
  const bool dense = rows.index == nullptr && rows.stride == part.length;
  const Index bytes = (dense ? part.count : 1) * part.length * size_of(rows.type);
  for (Index row = 0; row < (dense ? 1 : part.count); ++row) {
    const auto* start =
        static_cast<const std::byte*>(rows.data) + (rows.index != nullptr ? rows.index[row] : row) * stride;
    for (Index offset = 0; offset < bytes; offset += kCacheLine) queue.push(start + offset);
  }
}

Prefetcher prefetch_plain(LineQueue& queue, const Submatrix& part, Index runs, Index streams) {
  const Rows& rows = part.rows;
  const Index stride = rows.stride * size_of(rows.type);
  const Index bytes = part.length * size_of(rows.type);
  const auto* first = static_cast<const std::byte*>(rows.data);
  if (part.count <= 0) return {};
  if (rows.index == nullptr && stride == bytes && runs > 0) return {{first, 0, bytes * part.count, 1}, runs};
  const Index paced = rows.index == nullptr ? lesser(part.count, runs) : 0;
  enqueue(queue, {rows.from(paced), part.count - paced, part.length});
  return {{first, stride, bytes, paced}, runs, streams};
}

}  // namespace kt
