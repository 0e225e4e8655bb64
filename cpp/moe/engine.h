#pragma once

#include "kernels/scope.h"
#include "moe/adapters.h"
#include "moe/schedule.h"

namespace kt {

// One thread's scratch. A row's length is never a multiple of 4 KiB, which would put every row in one cache set.
struct Workspace {
  static constexpr Index kDenseStep = 512;  // the depth of a Dense that is packed at a time
  static constexpr Index kMaskedStride = kDenseStep + 32;
  static constexpr Index kTransposedStride = kRowBlock + 32;
  static constexpr Index kSums = kMaxRank * 2 * kPanel;

  StripStream::Scratch strips;
  Bf16 panel[kDenseStep * kPanel];
  float tiles[2][kRowBlock * kPanel];
  // For adapter gradients. Operands are declared as floats, which is the larger type.
  float sums[kSums];
  float scaled[kRowMultiple * kMaxRank];
  float transposed[kMaxRank * kTransposedStride];
  // For dropout.
  float masked[kRowBlock * kMaskedStride];
};
static_assert(sizeof(Workspace) <= kWorkerScratchBytes);

struct DenseProduct {
  Rows a;  // operand type, with finite padding up to the tier's depth multiple
  Dense b;
  Rows c;  // FP32; its columns are written up to the next kWidthMultiple
  Index rows;
  bool accumulate = false;
  DropMask a_mask{};  // needs at most kRowBlock rows
  DropMask b_mask{};  // needs a depth of at most kRowBlock, and b not transposed
  Dense next{};       // the adapter that will be needed after b, to prefetch
};

// One thread's means of computing: the tier, its scratch and its counters.
class Engine {
 public:
  Engine(const Kernels& kernels, Worker& worker)
      : scope_(kernels),
        kernels_(kernels),
        worker_(worker),
        space_(*reinterpret_cast<Workspace*>(worker.scratch)),
        strips_(kernels, space_.strips) {}

  TaskStream& tasks() { return worker_.tasks; }
  Workspace& space() { return space_; }
  Rows tile(int index) { return {space_.tiles[index], DType::kF32, kPanel}; }

  void multiply(const Strip& strip, const StripProduct& product, const std::function<Strip()>& following);
  void multiply(const DenseProduct& product);

  // c += dropout(a x b), for one panel. With a mask the product cannot share c's accumulator, and takes tile 1.
  void add_masked(Rows a, const Dense& b, Rows c, Index rows, const DropMask& mask);

  // Every row of c becomes one panel of `bias`.
  void broadcast(const float* bias, Rows c, Index rows);

 private:
  Rows masked_copy(Rows source, Index rows, Index columns, Index padded_columns, DropMask mask, Index first_column);

  KernelScope scope_;
  const Kernels& kernels_;
  Worker& worker_;
  Workspace& space_;
  StripStream strips_;
};

// Starts fetching a small matrix that will be packed soon.
void prefetch(const Dense& dense);

}  // namespace kt
