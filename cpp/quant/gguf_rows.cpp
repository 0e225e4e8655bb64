#include "quant/gguf_rows.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "quant/coded_matrix.h"

namespace kt {
namespace {

constexpr Index kBlocksInSpan = kFactorColumns / kPanel;

// The bits from `At` on of each row's word, as adjacent elements.
template <class T, int At = 0>
void narrow(const std::uint32_t* wide, std::byte* to) {
  std::array<T, kPanel> elements;
  for (Index row = 0; row < kPanel; ++row) elements[row] = static_cast<T>(wide[row] >> At);
  std::memcpy(to, elements.data(), sizeof(elements));
}

// The second half of the rows has the high nibbles.
void narrow_to_nibbles(const std::uint32_t* wide, std::byte* to) {
  for (Index row = 0; row < kPanel / 2; ++row)
    to[row] = static_cast<std::byte>((wide[row] & 15) | wide[row + kPanel / 2] << 4);
}

Range overlap(Range range, Index first, Index count) {
  return {std::max(range.begin, first), std::min(range.end, first + count)};
}

// The result need not be the address of anything.
const std::byte* beyond(const void* base, Index bytes) {
  return reinterpret_cast<const std::byte*>(reinterpret_cast<std::uintptr_t>(base) + bytes);  // NOLINT(*-int-to-ptr)
}

// A slice may have only a part of the span.
void write_span(const GgufSpan& span, const Matrix& matrix, Index out_block, Index number) {
  const Index first_block = number * kBlocksInSpan;
  const Range blocks = overlap(matrix.in_blocks(), first_block, kBlocksInSpan);
  const auto* codes = reinterpret_cast<const std::byte*>(span.codes);
  std::memcpy(matrix.block(out_block, blocks.begin), codes + (blocks.begin - first_block) * matrix.block_bytes(),
              blocks.size() * matrix.block_bytes());

  const ScaleType type = matrix.format().scale_type;
  constexpr std::array kNarrow{narrow<std::uint8_t>, narrow<std::uint16_t>, narrow<std::uint32_t>};
  const auto write_record = is_nibble(type) ? narrow_to_nibbles : kNarrow[size_of(type) / 2];
  const Index count = kFactorColumns / matrix.format().group_columns;
  const Range groups = overlap(matrix.groups(), number * count, count);
  std::byte* record = matrix.record(out_block, groups.begin);
  for (Index group = groups.begin; group < groups.end; ++group, record += matrix.record_bytes())
    write_record(span.scales[group - number * count], record);

  if (factor_size(type) == 0) return;
  std::byte* const factors = matrix.factors(out_block, number);
  narrow<std::uint16_t>(span.factors, factors);
  if (is_pair(type)) narrow<std::uint16_t, 16>(span.factors, factors + 2 * kPanel);
}

}  // namespace

GgufRows::GgufRows(const Kernels& kernels, const std::string& name, const Format& format, const View& rows,
                   const View& codebook, Index out, Index in)
    : type_(std::ranges::find(kernels.gguf->types, format, &GgufType::format)), rows_(rows), codebook_(codebook) {
  const auto& types = kernels.gguf->types;
  require(type_ != std::end(types), "the format of ", name, " is not that of a GGUF type");
  const Index columns = type_->block_columns;
  require(in % columns == 0, name, " has ", in, " inputs, which are not whole blocks of ", columns);
  type_ = std::ranges::find_if(types, [&](const GgufType& each) {
    return each.format == format && in / columns * each.block_bytes == rows.shape[1];
  });
  require(type_ != std::end(types), "the rows of ", name, " do not have the size of its GGUF type");
  require_dense(name, rows, DType::kU8, {out, rows.shape[1]});
  if (type_->entries > 0) {
    require(static_cast<bool>(codebook), "the codebook of ", name, " is missing");
    require_dense("the codebook of " + name, codebook, DType::kU8, {type_->entries, type_->entry_weights});
  }
}

bool GgufRows::store(const Matrix& matrix, Index out_block) const {
  const Index span_bytes = kFactorColumns / type_->block_columns * type_->block_bytes;
  const Index rows = matrix.out() - out_block * kPanel;
  const Range numbers{matrix.in_blocks().begin / kBlocksInSpan, ceil_div(matrix.in_blocks().end, kBlocksInSpan)};
  const Index stride = rows_.shape[1];
  const std::byte* const blocks = matrix.block(out_block, matrix.in_blocks().begin);
  const std::byte* const next_records = matrix.record(out_block + 1, matrix.groups().begin);
  const Index record_bytes = kFactorColumns / matrix.format().group_columns * matrix.record_bytes() +
                             kPanel * factor_size(matrix.format().scale_type);  // of a span, with its factors
  alignas(kCacheLine) GgufSpan span;
  for (Index number = numbers.begin; number < numbers.end; ++number) {
    // A span is a short run in each of many rows, which no hardware prefetcher follows. The next rows are one long run.
    const std::byte* const later = beyond(rows_.data, ((out_block + 1) * stride + number * span_bytes) * kPanel);
    const Index next_block = (number + 1) * kBlocksInSpan - matrix.in_blocks().begin;
    const std::byte* const target = beyond(blocks, next_block * matrix.block_bytes());
    for (Index line = 0; line < record_bytes; line += kCacheLine)
      prefetch_to_l2(beyond(next_records, (number - numbers.begin) * record_bytes + line));
    const auto* first = static_cast<const std::byte*>(rows_.data) + out_block * kPanel * stride + number * span_bytes;
    const auto* codebook = static_cast<const std::uint8_t*>(codebook_.data);
    type_->read({first, stride, rows, stride - number * span_bytes, codebook, {later, target}}, span);
    write_span(span, matrix, out_block, number);
  }
  const ScaleType type = matrix.format().scale_type;
  if (factor_size(type) == 0)
    return !any_scale_too_large(type, matrix.record(out_block, matrix.groups().begin), matrix.groups().size() * kPanel);
  return !any_scale_too_large(ScaleType::kF16, matrix.factors(out_block, numbers.begin),
                              numbers.size() * kPanel * factor_size(type) / 2);
}

}  // namespace kt
