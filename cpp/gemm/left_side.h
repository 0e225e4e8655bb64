// One block of a term's A, in the form that its plan's kernels take.
#pragma once

#include "gemm/workspace.h"
#include "kernels/int8.h"

namespace kt {

// How a kernel takes A. The first is the tier's operand type, and the second FP32 without an index.
enum class LeftForm : std::uint8_t { kOperand, kFloats, kInt16, kInt8 };

inline bool is_integer(LeftForm form) { return form == LeftForm::kInt16 || form == LeftForm::kInt8; }

// One step of a term's B.
Int8Weights int8_weights(const Term& term, const CodedBlocks& step);

// It has kLargeLeftBytes. A thread maps it when it first asks.
std::span<std::byte> large_left_scratch();

class LeftSide {
 public:
  LeftSide() = default;
  LeftSide(const Kernels& kernels, const Term& term, LeftForm form, Range rows);

  // The scratch that a block of this depth takes. It is zero if A is read where it lies.
  Index bytes(Index depth) const;

  // Moves to a block. Unless `packs`, `scratch` holds it already.
  void select(Range depth, std::byte* scratch, bool packs, Workspace& space);

  // From a place in the whole depth on.
  Rows rows_at(Index depth) const { return current_.from(0, depth - first_); }
  const Int16Row* int16_at(Index depth) const { return codes_ + (depth - first_) / kInt16Depth * rows_.size(); }
  Int8Row* int8_at(Index depth) const { return bytes_ + (depth - first_) / kInt8Depth * int8_capacity(rows_.size()); }

 private:
  Index row_bytes(Index depth) const;
  void pack_transposed(Range depth, Index padded, Workspace& space) const;

  const Kernels* kernels_ = nullptr;
  const Term* term_ = nullptr;
  Range rows_;
  DType type_ = DType::kF32;
  LeftForm form_ = LeftForm::kOperand;
  bool in_place_ = false;
  Rows current_;
  Int16Row* codes_ = nullptr;
  Int8Row* bytes_ = nullptr;
  Index first_ = 0;
};

}  // namespace kt
