#include "dense/attention_pass.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "dense/tensors.h"
#include "gemm/int16_product.h"

namespace kt {
namespace {

// Fewer would not make up for converting the keys and values.
constexpr Index kLeastInt16Queries = 4 * kPanel;

bool suits_int16(Index width) { return width % kPanel == 0; }

// Where the codes of a key begin, in an operand that has a row for each key.
Index code_row(Index width, Index key) {
  return key / kKeyBlock * kKeyBlock * ceil_div(width, kInt16Depth) + key % kKeyBlock;
}

// For half a block of keys, which has no codes of its own.
void multiply_widening(const Kernels& kernels, const PanelProduct& product, Prefetcher& prefetcher) {
  constexpr Index kRows = 48;
  alignas(kCacheLine) float widened[kRows * kKeyBlock];
  for (Index row = 0; row < product.rows; row += kRows) {
    PanelProduct part = product;
    part.a = {widened, kernels.operand, product.depth};
    part.c = product.c.from(row);
    part.rows = lesser(kRows, product.rows - row);
    kernels.copy(product.a.from(row), part.a, part.rows, part.depth, part.depth, 1);
    kernels.multiply(part, prefetcher);
  }
}

const Attention& checked(const Attention& attention) {
  const auto [batch, queries, two] = attention.spans.shape;
  require_dense("spans", attention.spans, DType::kI64, {batch, queries, 2});
  const View& keys = attention.keys;
  require(batch > 0 && queries > 0 && keys.shape[0] > 0 && keys.shape[0] % batch == 0 && keys.shape[0] < INT32_MAX / 2,
          "every sequence needs some queries, and the same number of keys");
  require(attention.queries.shape[0] == batch * queries, "there must be a span for each query");
  require(keys.shape[1] > 0 && attention.queries.shape[1] > 0 && attention.queries.shape[1] % keys.shape[1] == 0,
          "the heads of queries must be a multiple of those of keys");
  for (const Index width : {keys.shape[2], attention.values.shape[2]})
    require(width > 0 && width <= kMaxHeadWidth, "a head's width must be from 1 to ", kMaxHeadWidth, ", not ", width);
  AttentionPass::require_heads("keys", keys, keys, keys.shape[2]);
  AttentionPass::require_heads("queries", attention.queries, attention.queries, keys.shape[2]);
  AttentionPass::require_heads("values", attention.values, keys, attention.values.shape[2]);
  if (attention.present) require_dense("present", attention.present, DType::kU8, {batch, keys.shape[0] / batch});
  if (const View& selected = attention.selected)
    require_dense("selected", selected, DType::kU8,
                  {batch, queries, round_up(selected.shape[2], sizeof(std::int32_t))});
  require(attention.scale > 0 && std::isfinite(attention.scale), "attention's scale must be positive");
  return attention;  // NOLINT(bugprone-return-const-ref-from-parameter): the pass's caller holds it
}

}  // namespace

AttentionPass::AttentionPass(Runtime& runtime, const Kernels& kernels, const Attention& attention, const View& output,
                             const View& log_sums)
    : kernels(kernels),
      attention(checked(attention)),
      output(output),
      log_sums(log_sums),
      batch(attention.spans.shape[0]),
      query_count(attention.spans.shape[1]),
      key_count(attention.keys.shape[0] / batch),
      key_heads(attention.keys.shape[1]),
      group(attention.queries.shape[1] / key_heads),
      key_width(attention.keys.shape[2]),
      value_width(attention.values.shape[2]),
      integers(kernels.int16 != nullptr && query_count * group >= kLeastInt16Queries && suits_int16(key_width) &&
               suits_int16(value_width)),
      lease(runtime),
      padded_keys_(round_up(key_count, kKeyBlock)) {
  read_spans();
  require_heads("the output", output, attention.queries, value_width);
  require_per_query("log_sums", log_sums);
  if (attention.present) {
    present_.resize(batch * padded_keys_);
    for (Index sequence = 0; sequence < batch; ++sequence) {
      std::copy_n(static_cast<const std::uint8_t*>(attention.present.data) + sequence * key_count, key_count,
                  present_.begin() + sequence * padded_keys_);
    }
  }
  if (attention.selected) read_selected();
}

void AttentionPass::read_spans() {
  const auto* given = static_cast<const Index*>(attention.spans.data);
  for (Index sequence = 0; sequence < batch; ++sequence) {
    for (Index first = 0; first < query_count; first += kPanel) {
      Spans& spans = spans_.emplace_back(Spans{.any = {key_count, 0}, .all = {0, key_count}});
      for (Index i = 0; i < lesser(kPanel, query_count - first); ++i, given += 2) {
        const Range span{given[0], given[1]};
        require(span.begin >= 0 && span.size() >= 0 && span.end <= key_count, "a span must lie among the keys");
        spans.begin[i] = static_cast<std::int32_t>(span.begin);
        spans.end[i] = static_cast<std::int32_t>(span.end);
        spans.all = {std::max(spans.all.begin, span.begin), lesser(spans.all.end, span.end)};
        if (span.size() > 0) spans.any = {lesser(spans.any.begin, span.begin), std::max(spans.any.end, span.end)};
      }
      spans.any =
          spans.any.size() > 0 ? Range{spans.any.begin / kPanel * kPanel, round_up(spans.any.end, kPanel)} : Range();
    }
  }
}

// All heads share the result, so that no head pays for the lists.
void AttentionPass::read_selected() {
  coverage_.resize(spans_.size() * padded_keys_ / kPanel);
  seen_ = Buffer(std::ssize(spans_) * padded_keys_ * Index{sizeof(std::uint64_t)});
  lease.for_each("attention.keys", even_tasks(std::ssize(spans_), 1),
                 [this](const Task& task) { mark_seen(task.item); });
}

void AttentionPass::mark_seen(Index place) {
  const Index sequence = place / ceil_div(query_count, kPanel);
  const Index first = place % ceil_div(query_count, kPanel) * kPanel;
  const Index queries = lesser(kPanel, query_count - first);
  Spans& spans = spans_[place];
  const std::span seen(seen_.as<std::uint64_t>() + place * padded_keys_, padded_keys_);
  std::ranges::fill(seen, 0);

  // A query's bit flips at both ends of its span.
  for (Index i = 0; i < queries; ++i) {
    for (const Index key : {spans.begin[i], spans.end[i]}) {
      if (key < padded_keys_) seen[key] ^= std::uint64_t{1} << i;
    }
  }
  std::uint64_t inside = 0;
  for (Index key = 0; key < padded_keys_; ++key) {
    inside ^= seen[key];
    seen[key] = present_.empty() || present_[sequence * padded_keys_ + key] != 0 ? inside : 0;
  }

  const Index count = attention.selected.shape[2] / Index{sizeof(std::int32_t)};
  const auto* lists = static_cast<const std::int32_t*>(attention.selected.data);
  for (Index i = 0; i < queries; ++i) {
    for (const Index key : std::span(lists + (sequence * query_count + first + i) * count, count)) {
      if (key >= 0 && key < key_count) seen[key] |= std::uint64_t{1} << i;
    }
  }

  spans.any = {};
  for (Index key = 0; key < padded_keys_; key += kPanel) {
    const auto words = seen.subspan(key, kPanel);
    const auto all_are = [words](std::uint64_t word) { return std::ranges::count(words, word) == kPanel; };
    if (all_are(0)) continue;
    coverage_[(place * padded_keys_ + key) / kPanel] = all_are(~std::uint64_t{0}) ? Coverage::kAll : Coverage::kSome;
    spans.any = {spans.any.size() > 0 ? spans.any.begin : key, key + kPanel};
  }
}

void AttentionPass::require_heads(std::string_view name, const View& view, const View& model, Index width) {
  require_float_rows(name, view, {model.shape[0], model.shape[1], width});
  require(view.type == DType::kBf16, name, " must be bfloat16");
}

void AttentionPass::require_per_query(std::string_view name, const View& view) const {
  require_dense(name, view, DType::kF32, {batch, key_heads * group, query_count});
}

QueryPanel AttentionPass::panel(Index unit, Index number) const {
  const Index sequence = unit / key_heads;
  const Index first = number / group * kPanel;
  const Index place = sequence * ceil_div(query_count, kPanel) + number / group;
  const Spans& spans = spans_[place];
  const std::uint8_t* present = present_.empty() ? nullptr : &present_[sequence * padded_keys_];
  return {.sequence = sequence,
          .head = unit % key_heads * group + number % group,
          .queries = {first, lesser(first + kPanel, query_count)},
          .keys = spans.any,
          .open = present != nullptr ? Range() : spans.all,
          .mask = {spans.begin.data(), spans.end.data(), present},
          .coverage = coverage_.empty() ? nullptr : &coverage_[place * padded_keys_ / kPanel],
          .seen = coverage_.empty() ? nullptr : seen_.as<std::uint64_t>() + place * padded_keys_};
}

Rows AttentionPass::rows_of(const View& view, const QueryPanel& panel) const {
  return view.rows().from(panel.sequence * query_count + panel.queries.begin, panel.head * view.stride[1]);
}

float* AttentionPass::per_query(const View& view, const QueryPanel& panel) const {
  return view.matrix(panel.sequence).row<float>(panel.head) + panel.queries.begin;
}

Rows AttentionPass::key_rows(const View& view, Index unit, Index key) const {
  return view.rows().from(unit / key_heads * key_count + key, unit % key_heads * view.stride[1]);
}

void AttentionPass::for_each_wave(Index slot_bytes, const std::function<void(Index, Range)>& prepare,
                                  const std::function<void(Range)>& run) {
  constexpr Index kBytesPerThread = Index{4} << 20;
  const Index units = batch * key_heads;
  const Index fitting = std::max<Index>(kBytesPerThread * std::ssize(lease.plan().threads) / slot_bytes, 1);
  wave_ = ceil_div(units, ceil_div(units, fitting));
  slot_bytes_ = slot_bytes;
  scratch_ = lease.scratch(kAllPools, wave_ * slot_bytes);
  for (Index first = 0; first < units; first += wave_) {
    const Range wave{first, lesser(first + wave_, units)};
    Queues blocks(1);
    for (Index key = 0; key < key_count; key += kKeyBlock) {
      for (Index unit = wave.begin; unit < wave.end; ++unit)
        blocks[0].push_back({.item = unit, .rows = {key, lesser(key + kKeyBlock, key_count)}});
    }
    lease.for_each(
        "attention.keys", blocks, [&](const Task& task) { prepare(task.item, task.rows); },
        bytes_per_row(slot_bytes / padded_keys_ + 2 * (key_width + value_width)));
    run(wave);
  }
}

Index AttentionPass::operand_bytes(Index width) const {
  return values_bytes(width) + (integers ? padded_keys_ * ceil_div(width, kKeyBlock) * Index{sizeof(Int16Row)} : 0);
}

LeftOperand AttentionPass::by_key(std::byte* operand, Index width, Index key) const {
  return {Rows{operand, stored_type(), padded(width)}.from(key),
          integers ? codes_of(operand, width) + code_row(width, key) : nullptr};
}

LeftOperand AttentionPass::by_column(std::byte* operand, Index width, Range keys) const {
  const Index row = keys.begin / kKeyBlock * padded(width);
  return {Rows{operand, stored_type(), kKeyBlock}.from(row, keys.begin % kKeyBlock),
          integers && keys.size() == kKeyBlock ? codes_of(operand, width) + row : nullptr};
}

void AttentionPass::copy_by_key(const View& view, Index unit, Range keys, std::byte* operand) const {
  const Index width = view.shape[2];
  const Rows to = by_key(operand, width, keys.begin).values;
  kernels.copy(key_rows(view, unit, keys.begin), to, keys.size(), width, padded(width), 1);
  std::memset(to.from(keys.size()).data, 0, (kKeyBlock - keys.size()) * padded(width) * size_of(to.type));
  if (integers) kernels.int16->pack(to, kKeyBlock, width, codes_of(operand, width) + code_row(width, keys.begin));
}

void AttentionPass::copy_by_column(const View& view, Index unit, Range keys, std::byte* operand) const {
  const Index width = view.shape[2];
  const Rows to = by_column(operand, width, keys).values;
  if (keys.size() < kKeyBlock) std::memset(to.data, 0, width * kKeyBlock * size_of(to.type));
  kernels.transpose(key_rows(view, unit, keys.begin), to, keys.size(), width);
  if (integers) kernels.int16->pack(to, width, kKeyBlock, codes_of(operand, width) + keys.begin / kKeyBlock * width);
}

Rows AttentionPass::staged(const View& view, const QueryPanel& panel, Bf16* staging) const {
  const Index width = view.shape[2];
  const Rows rows{staging, DType::kBf16, padded(width)};
  kernels.copy(rows_of(view, panel), rows, panel.queries.size(), width, width, 1);
  return rows;
}

void AttentionPass::write_transposed(float* tile, const View& view, const QueryPanel& panel, Bf16* staging) const {
  const Index width = view.shape[2];
  const Rows rows{staging, DType::kBf16, padded(width)};
  kernels.transpose({tile, DType::kF32, kPanel}, rows, width, panel.queries.size());
  kernels.copy(rows, rows_of(view, panel), panel.queries.size(), width, width, 1);
}

void AttentionPass::prefetch(const View& view, const QueryPanel& panel) const {
  const Rows rows = rows_of(view, panel);
  for (Index row = 0; row < panel.queries.size(); ++row) {
    for (Index column = 0; column < view.shape[2]; column += kCacheLine / Index{sizeof(Bf16)})
      prefetch_to_l1(rows.row<Bf16>(row) + column);
  }
}

void AttentionPass::pack_queries(Rows rows, Index width, const QueryPanel& panel, Bf16* to) const {
  kernels.pack_columns({rows, width, panel.queries.size(), to, padded(width), kPanel});
}

void AttentionPass::multiply(Worker& worker, const LeftOperand& a, const Bf16* panel, Rows c, Index rows, Index depth,
                             bool accumulate, const Blocks& upcoming) const {
  const Index passes = a.codes != nullptr ? kernels.int16->passes(rows) : kernels.passes(rows);
  Prefetcher prefetcher(upcoming, passes * ceil_div(depth, kPanel));
  worker.work.flops += 2 * rows * depth * c.stride;
  if (a.codes == nullptr) {
    const PanelProduct product{a.values, panel, c, rows, depth, c.stride, accumulate};
    return a.values.type == kernels.operand ? kernels.multiply(product, prefetcher)
                                            : multiply_widening(kernels, product, prefetcher);
  }
  // The widest heads have more rows, or more depth, than one product in integers takes.
  for (Index row = 0; row < rows; row += kRowBlock) {
    for (Index step = 0; step < depth; step += kInt16Depth) {
      const PanelProduct part{a.values.from(row, step),      panel + step * c.stride,           c.from(row),
                              lesser(kRowBlock, rows - row), lesser(kInt16Depth, depth - step), c.stride,
                              accumulate || step > 0};
      const Int16Row* codes = a.codes + step / kInt16Depth * kKeyBlock + row;
      worker.work.flops += 2 * multiply_in_int16(kernels, part, codes, prefetcher) * part.depth * part.width;
    }
  }
}

void AttentionPass::score(Worker& worker, std::byte* key_operand, Range keys, const QueryPanel& panel,
                          const Bf16* packed, float* scores, const Blocks& upcoming) const {
  const Rows tile{scores, DType::kF32, kPanel};
  multiply(worker, by_key(key_operand, key_width, keys.begin), packed, tile, keys.size(), padded(key_width), false,
           upcoming);
  if (panel.seen != nullptr) {
    for (Index key = keys.begin; key < keys.end; key += kPanel) {
      if (panel.coverage[key / kPanel] != Coverage::kAll)
        kernels.dense->mask_scores_by_bits(tile.row<float>(key - keys.begin), kPanel, panel.seen + key);
    }
    return;
  }
  const Range before{keys.begin, std::clamp(panel.open.begin, keys.begin, keys.end)};
  const Range after{std::clamp(panel.open.end, before.end, keys.end), keys.end};
  for (const Range masked : {before, after}) {
    if (masked.size() > 0) kernels.dense->mask_scores(tile.row<float>(masked.begin - keys.begin), masked, panel.mask);
  }
}

}  // namespace kt
