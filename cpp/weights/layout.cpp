#include "weights/layout.h"

#include <unistd.h>

#include "base/error.h"
#include "quant/coded_matrix.h"

namespace kt {

Index unpadded_bytes(const Format& format, Index out, Index in) {
  const Index codes = out * in * bits_of(format.code) / 8;
  if (format.code == Code::kBf16) return codes;
  const ScaleType type = format.scale_type;
  const Index groups =
      ceil_div(out, format.group_rows) * (format.group_columns > 0 ? ceil_div(in, format.group_columns) : 1);
  const Index scales = groups * (size_of(type) + (format.zero_points ? 1 : 0)) / (is_nibble(type) ? 2 : 1);
  const Index factors = out * (type == ScaleType::kE4M3 ? 1 : ceil_div(in, kFactorColumns)) * factor_size(type);
  return codes + scales + factors + (format.reordered ? 2 * in : 0);
}

WeightLayout::WeightLayout(LayerSpec spec, Index pools) : spec_(std::move(spec)) {
  require(spec_.experts >= 1 && spec_.experts <= kMaxExperts, "the number of experts must be from 1 to ", kMaxExperts,
          ", not ", spec_.experts);
  for (const auto& [name, format, out, in, cuts_inputs, absent] : spec_.projections) {
    require(lesser(out, in) >= 1 && out <= kMaxFeatures && in <= kMaxFeatures, "each size of the ", name,
            " weight must be from 1 to ", kMaxFeatures, ", not ", out, " x ", in);
    require_supported(format);
    require(!spec_.plain || format.code == Code::kBf16, "plain weights are BF16, and cannot have another format");
    pools = spec_.dense ? 1 : lesser(pools, ceil_div(cuts_inputs ? in : out, kPanel));
    bias_offsets_.push_back(bias_offsets_.back() + (spec_.has_bias && !absent ? round_up(out, kPanel) : 0));
  }
  for (Index pool = 0; pool < pools; ++pool) {
    Slice& slice = slices_.emplace_back();
    for (const auto& [name, format, out, in, cuts_inputs, absent] : spec_.projections) {
      const Matrix whole = Matrix::packed(format, out, in);
      const Matrix part = cuts_inputs ? whole.slice(whole.out_blocks(), whole.in_blocks().part(pool, pools))
                                      : whole.slice(whole.out_blocks().part(pool, pools), whole.in_blocks());
      slice.matrices.push_back(part);
      slice.offsets.push_back(slice.offsets.back() + (absent || spec_.plain ? 0 : part.bytes()));
    }
  }
}

Index WeightLayout::slice_bytes(int pool) const {
  return round_up(spec_.experts * slices_[pool].offsets.back(), sysconf(_SC_PAGESIZE));
}

Matrix WeightLayout::plain_matrix(int pool, Rows rows, int projection) const {
  const Matrix& part = slices_[pool].matrices[projection];
  return Matrix::plain(rows, part.out(), part.in()).slice(part.out_blocks(), part.in_blocks());
}

}  // namespace kt
