#pragma once

#include <memory>
#include <vector>

#include "moe/shape.h"
#include "quant/coded_matrix.h"
#include "runtime/runtime.h"

namespace kt {

// Raise it whenever the same weights would be packed into other bytes: files of packed weights are keyed by it.
inline constexpr int kPackedLayoutVersion = 3;

// The one copy of a layer's frozen weights.
//
// Each pool holds, on its own node, a slice of whole panels of every expert's intermediate dimension: rows of gate and
// up, columns of down. A slice is one allocation, of packed matrices. Plain weights take none.
class ExpertWeights {
 public:
  // Reserves the memory. Every matrix and bias must be stored before the weights are used.
  ExpertWeights(const ExpertShape& shape, std::shared_ptr<Runtime> runtime, const Kernels& kernels);

  // `matrix` is [out, in], BF16 or FP32, with a unit stride in either dimension. It is quantised to the format.
  void store(Index expert, Projection projection, const View& matrix);
  // Keeps the codes and scales as they are.
  void store_codes(Index expert, Projection projection, const CodedMatrix& matrix);
  // For a plain layer: `stack` is BF16 [experts, out, in], with a unit stride along its rows. It is neither copied nor
  // checked for values that are not finite. It must outlive its use, and may change between calls.
  void borrow(Projection projection, const View& stack);
  void store_bias(Index expert, Projection projection, const View& bias);
  // Into a dense BF16 [out, in].
  void unpack(Index expert, Projection projection, const View& matrix) const;
  std::vector<float> unpack_bias(Index expert, Projection projection) const;

  // Throws, naming the first matrix or bias that was never stored.
  void require_complete() const;

  // Every byte that the stores write: one segment for each slice, then one for the biases.
  std::vector<std::span<const std::byte>> segments() const;
  // One expert's part of a slice's segment, as lengths of data and of the gap that follows each.
  std::vector<std::pair<Index, Index>> runs(int pool) const;
  // Takes each segment from its page-aligned offset in a file, whose pages all processes share. A later store copies
  // the pages that it writes, and leaves the file alone.
  void map(int file, std::span<const Index> offsets);

  const ExpertShape& shape() const { return shape_; }
  Runtime& runtime() const { return *runtime_; }
  const Kernels& kernels() const { return *kernels_; }
  Index bytes() const;

  // Pools beyond the number of panels hold nothing.
  int slice_count() const { return static_cast<int>(slices_.size()); }
  Range slice_panels(int pool) const { return slices_[pool].panels; }

  // One pool's slice.
  Matrix matrix(int pool, Index expert, Projection projection) const;
  // The same of any [out, in] matrix.
  Matrix plain_slice(int pool, Rows rows, Projection projection) const;

  // Padded to whole panels. Null if the layer has no biases.
  const float* bias(Index expert, Projection projection) const;
  // Its place among all of them.
  Index bias_offset(Index expert, Projection projection) const;

 private:
  struct Slice {
    Range panels;
    Pages memory;
    Index expert_bytes = 0;
    std::array<Index, 3> offsets{};  // of each projection within an expert
  };

  Matrix sliced(const Matrix& whole, Range panels, Projection projection) const;
  Matrix layout(Range panels, Projection projection) const;
  Index expert_bytes(Range panels) const;
  Queues block_rows(Index expert, Projection projection) const;
  void pack_codes(Runtime::Lease& lease, Index expert, Projection projection, const CodedMatrix& matrix);
  void require_part(Index expert, Projection projection, bool is_bias) const;
  void require_packed() const;
  void require_stored(Index expert, Projection projection, bool is_bias) const;
  void mark_stored(Index expert, Projection projection, bool is_bias, bool is_stored = true);

  ExpertShape shape_;
  std::shared_ptr<Runtime> runtime_;
  const Kernels* kernels_;
  std::vector<Slice> slices_;
  std::array<View, 3> borrowed_;
  std::vector<float> biases_;
  std::vector<bool> stored_;  // [expert][projection][matrix, bias]
  Index missing_ = 0;
};

}  // namespace kt
