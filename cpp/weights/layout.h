// Where each packed matrix of a layer lies. A layout has no memory, and depends on neither the tier nor the threads.
#pragma once

#include <string>
#include <vector>

#include "quant/matrix.h"

namespace kt {

// Raise it whenever the same weights would be packed into other bytes: files of packed weights are keyed by it.
inline constexpr int kPackedLayoutVersion = 3;

inline constexpr Index kMaxExperts = Index{1} << 16;

// Of a matrix's codes and all that goes with them, without padding or gaps: what estimates of memory count.
Index unpadded_bytes(const Format& format, Index out, Index in);

// An [out, in] matrix that every expert has.
struct ProjectionSpec {
  std::string name;
  Format format;
  Index out = 0;
  Index in = 0;
  bool cuts_inputs = false;  // the pools share out its columns, and not its rows
  bool absent = false;       // it only keeps the numbers of the projections after it
};

struct LayerSpec {
  std::vector<ProjectionSpec> projections;
  Index experts = 1;
  bool has_bias = false;
  bool dense = false;  // a linear layer, which counts as one expert and belongs to no pool
  bool plain = false;  // the matrices are the caller's, and take no bytes here
};

// Each pool has a slice of whole panels of every matrix. A slice is one run of bytes: [expert][projection][Matrix].
// The biases are FP32, [expert][projection][out], each padded with zeros to whole panels.
class WeightLayout {
 public:
  WeightLayout(LayerSpec spec, Index pools);

  const LayerSpec& spec() const { return spec_; }

  // Pools beyond the number of panels have no slice.
  int slice_count() const { return static_cast<int>(slices_.size()); }
  // A whole number of pages.
  Index slice_bytes(int pool) const;

  // In the slice that begins at `bytes`.
  Matrix matrix(int pool, Index expert, int projection, std::byte* bytes) const {
    const Slice& slice = slices_[pool];
    return slice.matrices[projection].at(bytes + expert * slice.offsets.back() + slice.offsets[projection]);
  }
  // The same pool's part of the caller's [out, in] matrix.
  Matrix plain_matrix(int pool, Rows rows, int projection) const;

  Index bias_offset(Index expert, int projection) const {
    return expert * bias_offsets_.back() + bias_offsets_[projection];
  }

 private:
  // Offsets are those of each projection within an expert, and then the size of an expert.
  struct Slice {
    std::vector<Matrix> matrices;
    std::vector<Index> offsets{0};
  };

  LayerSpec spec_;
  std::vector<Slice> slices_;
  std::vector<Index> bias_offsets_{0};
};

}  // namespace kt
