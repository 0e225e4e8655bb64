#include "gemm/left_side.h"

#include <algorithm>

#include "base/pages.h"

namespace kt {

Int8Weights int8_weights(const Term& term, const CodedBlocks& step) {
  return {step, term.direction == Direction::kBackward,
          step.records.offsets || step.records.group_columns < term.b.in()};
}

std::span<std::byte> large_left_scratch() {
  thread_local const Pages pages(kLargeLeftBytes);
  return {pages.data(), static_cast<std::size_t>(pages.bytes())};
}

LeftSide::LeftSide(const Kernels& kernels, const Term& term, LeftForm form, Range rows)
    : kernels_(&kernels),
      term_(&term),
      rows_(rows),
      type_(form == LeftForm::kFloats ? DType::kF32 : kernels.operand),
      form_(form) {
  const Index columns = unpadded_depth(term);
  const bool ends_early = round_up(term.b.depth(term.direction).end, kernels.depth_multiple) > columns;
  const bool takes_index = kernels.takes_index && form == LeftForm::kOperand;
  // Many panels make up for a copy.
  const Index colliding = kernels.tuning.colliding_a_stride;
  const bool collides =
      colliding > 0 && term.a.stride * size_of(type_) % colliding == 0 && term.b.panels(term.direction).size() > 1;
  in_place_ = !collides && !is_integer(form) && term.a.type == type_ && (term.a.index == nullptr || takes_index) &&
              (term.a_is_padded || !ends_early) && term.has_plain_a();
}

Index LeftSide::row_bytes(Index depth) const {
  return odd_lines(round_up(depth, kernels_->depth_multiple) * size_of(type_));
}

Index LeftSide::bytes(Index depth) const {
  if (in_place_) return 0;
  if (form_ == LeftForm::kInt8)
    return ceil_div(depth, kInt8Depth) * int8_capacity(rows_.size()) * Index{sizeof(Int8Row)};
  if (form_ == LeftForm::kInt16) return rows_.size() * ceil_div(depth, kInt16Depth) * Index{sizeof(Int16Row)};
  return rows_.size() * row_bytes(depth);
}

void LeftSide::select(Range depth, std::byte* scratch, bool packs, Workspace& space) {
  const Term& term = *term_;
  first_ = depth.begin;
  current_ = term.a.from(rows_.begin, depth.begin);
  if (in_place_) return;
  const Rows source = current_;
  if (form_ == LeftForm::kInt8) {
    bytes_ = reinterpret_cast<Int8Row*>(scratch);
    for (Index k = depth.begin; packs && k < depth.end; k += kInt8Depth) {
      const Range step{k, lesser(k + kInt8Depth, depth.end)};
      const CodedBlocks weights = term.b.blocks(term.direction, term.b.panels(term.direction).begin, step);
      kernels_->int8->quantise(rows_at(k), rows_.size(), lesser(step.end, unpadded_depth(term)) - k,
                               int8_weights(term, weights), int8_at(k));
    }
    return;
  }
  if (form_ == LeftForm::kInt16) {
    codes_ = reinterpret_cast<Int16Row*>(scratch);
    if (packs) kernels_->int16->pack(source, rows_.size(), depth.size(), codes_);
    return;
  }
  current_ = {scratch, type_, row_bytes(depth.size()) / size_of(type_)};
  if (!packs) return;
  const Index padded = round_up(depth.size(), kernels_->depth_multiple);
  const Index columns = lesser(depth.end, unpadded_depth(term)) - depth.begin;
  if (term.a_is_transposed) return pack_transposed({depth.begin, depth.begin + columns}, padded, space);
  kernels_->copy(source, current_, rows_.size(), columns, padded, 1);
  if (term.a_mask.row_keys != nullptr) {
    kernels_->drop(current_, rows_.size(), columns, term.a_mask.from(rows_.begin, depth.begin));
  }
}

void LeftSide::pack_transposed(Range depth, Index padded, Workspace& space) const {
  const Term& term = *term_;
  const Rows scaled{space.staging, DType::kF32, round_up(rows_.size(), kWidthMultiple)};
  for (Index first = 0; first < padded; first += kRowMultiple) {
    const Index given = std::clamp<Index>(depth.size() - first, 0, kRowMultiple);
    const Rows source = term.a.from(depth.begin + first, rows_.begin);
    const Index at_once = term.a_weights != nullptr ? 1 : given;
    for (Index i = 0; i < given; i += at_once) {
      const float weight = term.a_weights != nullptr ? term.a_weights[depth.begin + first + i] : 1;
      kernels_->copy(source.from(i), scaled.from(i), at_once, rows_.size(), rows_.size(), term.a_scale * weight);
    }
    // Whole squares are the fastest to transpose, and a row has room for them.
    std::fill(scaled.row<float>(given), scaled.row<float>(kRowMultiple), 0.0F);
    kernels_->transpose(scaled, current_.from(0, first), kRowMultiple, rows_.size());
  }
}

}  // namespace kt
