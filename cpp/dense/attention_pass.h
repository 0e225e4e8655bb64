// What attention's forward and backward share: the checked call, its panels of queries, and the keys as operands.
//
// Scores are computed transposed, K Qt, so that the small side is the one that is packed. A unit is one head of keys of
// one sequence. Its panels each hold kPanel queries of one head, and are numbered by position first, then by head.
#pragma once

#include <vector>

#include "base/buffer.h"
#include "dense/attention.h"
#include "kernels/dense.h"

namespace kt {

inline constexpr float kLog2E = 1.44269504F;
// The most keys of one step. Steps begin and end at multiples of kPanel, and stay within a block of this many.
inline constexpr Index kKeyBlock = 128;

// How many of the pairs of a panel's queries and kPanel keys see each other.
enum class Coverage : std::uint8_t { kNone, kSome, kAll };

struct QueryPanel {
  Index sequence;
  Index head;
  Range queries;
  Range keys;  // those that any of the queries sees, in whole multiples of kPanel
  Range open;  // those that all of them see
  ScoreMask mask;
  // With selected keys, these two stand in for `open` and `mask`.
  const Coverage* coverage = nullptr;   // for each kPanel keys
  const std::uint64_t* seen = nullptr;  // for each key, a bit for each query

  // Whether any query may see one of the kPanel keys from `key` on.
  bool sees(Index key) const {
    return key >= keys.begin && key < keys.end && (coverage == nullptr || coverage[key / kPanel] != Coverage::kNone);
  }
};

// The left side of a product.
struct LeftOperand {
  Rows values;
  const Int16Row* codes = nullptr;  // the same, if it may be multiplied in integers; kKeyBlock rows a kInt16Depth
};

class AttentionPass {
 public:
  AttentionPass(Runtime& runtime, const Kernels& kernels, const Attention& attention, const View& output,
                const View& log_sums);

  // Throws unless `view` has the tokens and heads of `model`, and this width.
  static void require_heads(std::string_view name, const View& view, const View& model, Index width);
  void require_per_query(std::string_view name, const View& view) const;

  Index panels_per_unit() const { return ceil_div(query_count, kPanel) * group; }
  QueryPanel panel(Index unit, Index number) const;
  Rows rows_of(const View& view, const QueryPanel& panel) const;
  float* per_query(const View& view, const QueryPanel& panel) const;
  Rows key_rows(const View& view, Index unit, Index key) const;

  // Takes the units in waves that fit the caches. First `prepare(unit, keys)` fills each unit's slot of scratch,
  // a block of keys at a time; then comes `run(units)`.
  void for_each_wave(Index slot_bytes, const std::function<void(Index, Range)>& prepare,
                     const std::function<void(Range)>& run);
  std::byte* slot(Index unit) const { return scratch_ + unit % wave_ * slot_bytes_; }

  // An operand in a slot is either [keys][width] or, for each block of keys, [width][kKeyBlock]. Both have zeros for
  // padding. With `integers`, the codes of these rows follow, and the rows themselves are seldom read and stay BF16.
  Index operand_bytes(Index width) const;
  Index sums_bytes(Index width) const { return padded_keys_ * padded(width) * size_of(DType::kF32); }
  LeftOperand by_key(std::byte* operand, Index width, Index key) const;
  LeftOperand by_column(std::byte* operand, Index width, Range keys) const;
  void copy_by_key(const View& view, Index unit, Range keys, std::byte* operand) const;
  void copy_by_column(const View& view, Index unit, Range keys, std::byte* operand) const;

  // A head's rows lie a multiple of 4 KiB apart, so a square of them does not fit in L1. They go through `staging`,
  // which has room for a panel, one whole row at a time.
  Rows staged(const View& view, const QueryPanel& panel, Bf16* staging) const;
  void write_transposed(float* tile, const View& view, const QueryPanel& panel, Bf16* staging) const;
  // Starts to fetch a panel's rows.
  void prefetch(const View& view, const QueryPanel& panel) const;

  // Into a panel with a column for each query.
  void pack_queries(Rows rows, Index width, const QueryPanel& panel, Bf16* to) const;
  // Into `c`, a panel as wide as its stride.
  void multiply(Worker& worker, const LeftOperand& a, const Bf16* panel, Rows c, Index rows, Index depth,
                bool accumulate, const Blocks& upcoming = {}) const;
  // The tile of `keys` against a panel of queries, masked.
  void score(Worker& worker, std::byte* key_operand, Range keys, const QueryPanel& panel, const Bf16* packed,
             float* scores, const Blocks& upcoming = {}) const;

  // A depth that every tier takes.
  static constexpr Index padded(Index width) { return round_up(width, 2 * kWidthMultiple); }

  const Kernels& kernels;
  const Attention& attention;
  const View& output;
  const View& log_sums;
  const Index batch;
  const Index query_count;
  const Index key_count;
  const Index key_heads;
  const Index group;
  const Index key_width;
  const Index value_width;
  const bool integers;
  Runtime::Lease lease;

 private:
  void read_spans();
  void read_selected();
  void mark_seen(Index place);
  DType stored_type() const { return integers ? DType::kBf16 : kernels.operand; }
  Index values_bytes(Index width) const { return padded_keys_ * padded(width) * size_of(stored_type()); }
  Int16Row* codes_of(std::byte* operand, Index width) const {
    return reinterpret_cast<Int16Row*>(operand + values_bytes(width));
  }

  const Index padded_keys_;
  // For each sequence and each kPanel of its queries.
  struct Spans {
    std::array<std::int32_t, kPanel> begin{};
    std::array<std::int32_t, kPanel> end{};
    Range any;
    Range all;
  };
  std::vector<Spans> spans_;
  std::vector<std::uint8_t> present_;
  std::vector<Coverage> coverage_;  // these two have a row for each of `spans_`, if there are selected keys
  Buffer seen_;
  std::byte* scratch_ = nullptr;
  Index slot_bytes_ = 0;
  Index wave_ = 1;
};

}  // namespace kt
