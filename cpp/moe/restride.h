#pragma once

#include <array>
#include <cstdlib>
#include <limits>

#include "kernels/table.h"
#include "moe/routing.h"

namespace kt {

// A stack of matrices, one for each expert, as kernels want it: with a unit stride in the last dimension.
//
// That is the caller's own tensor where possible. PEFT's B has the expert as its fastest index, and gathering it expert
// by expert would take most of a step; such a tensor gets a copy that is transposed in blocks, once a call.
class Restrided {
 public:
  Restrided(const View& original, DType copy_type) : original_(original), view_(original) {
    if (!original || original.has_unit_stride(2)) return;
    const auto [experts, rows, columns] = original.shape;
    const Index expert_bytes = odd_lines(rows * columns * size_of(copy_type));
    copy_ = Buffer(experts * expert_bytes);
    view_ = {copy_.as<void>(), copy_type, 3, original.shape, {expert_bytes / size_of(copy_type), columns, 1}};
  }

  const View& view() const { return view_; }

  // Fills the copy, at least for the experts that have rows.
  void gather(Runtime::Lease& lease, const Kernels& kernels, const Routing& routing) const {
    transfer(lease, kernels, &routing);
  }

  // Writes all of the copy back.
  void scatter(Runtime::Lease& lease, const Kernels& kernels) const { transfer(lease, kernels, nullptr); }

 private:
  // The most elements of each expert in one task. With a few hundred experts, the block stays in L2.
  static constexpr Index kElementsPerTask = 256;
  static constexpr Index kLeastElements = 32;
  static constexpr Index kExpertsPerLine = 16;

  static bool expert_is_fastest(const View& view) {
    const Index reach = view.shape[1] * std::abs(view.stride[1]) + view.shape[2] * std::abs(view.stride[2]);
    return view.stride[0] == 1 && reach <= std::numeric_limits<std::int32_t>::max();
  }

  // `original` is rows x columns, and `copy` its transpose.
  static void transpose(const Kernels& kernels, bool gathers, Rows original, Rows copy, Index rows, Index columns) {
    if (gathers) {
      kernels.transpose(original, copy, rows, columns);
    } else {
      kernels.transpose(copy, original, columns, rows);  // NOLINT(readability-suspicious-call-argument)
    }
  }

  // With `routing` it gathers; without, it scatters.
  void transfer(Runtime::Lease& lease, const Kernels& kernels, const Routing* routing) const {
    if (view_.data == original_.data) return;
    const char* stage = routing != nullptr ? "adapters.gather" : "adapters.scatter";
    const Index bytes = size_of(original_.type) + size_of(view_.type);
    if (expert_is_fastest(original_)) {
      const Index elements = view_.shape[1] * view_.shape[2];
      const Index share = round_up(ceil_div(elements, 4 * std::ssize(lease.plan().threads)), kLeastElements);
      lease.for_each(
          stage, even_tasks(elements, lesser(share, kElementsPerTask)),
          [&](const Task& task) { transfer_elements(kernels, routing, task.rows); },
          bytes_per_row(view_.shape[0] * bytes));
    } else {
      const auto body = [&](const Task& task) {
        if (routing == nullptr || routing->rows_of_expert(task.item).size() > 0) {
          transfer_expert(kernels, routing != nullptr, task.item);
        }
      };
      lease.for_each(stage, even_tasks(view_.shape[0], 1), body,
                     bytes_per_row(view_.shape[1] * view_.shape[2] * bytes));
    }
  }

  void transfer_elements(const Kernels& kernels, const Routing* routing, Range elements) const {
    std::array<std::int32_t, kElementsPerTask> offsets{};
    for (Index i = 0, row = elements.begin / view_.shape[2], column = elements.begin % view_.shape[2];
         i < elements.size(); ++i) {
      offsets[i] = static_cast<std::int32_t>(row * original_.stride[1] + column * original_.stride[2]);
      if (++column == view_.shape[2]) {
        column = 0;
        ++row;
      }
    }
    const Rows original{original_.data, original_.type, 1, offsets.data()};
    const auto has_rows = [&](Range experts) {
      return routing == nullptr ||
             routing->first_row_of_expert()[experts.end] > routing->first_row_of_expert()[experts.begin];
    };
    for (Index first = 0; first < view_.shape[0]; first += kExpertsPerLine) {
      const Range experts{first, lesser(first + kExpertsPerLine, view_.shape[0])};
      if (!has_rows(experts)) continue;
      transpose(kernels, routing != nullptr, original.from(0, first), view_.rows().from(first, elements.begin),
                elements.size(), experts.size());
    }
  }

  void transfer_expert(const Kernels& kernels, bool gathers, Index expert) const {
    const auto [experts, rows, columns] = view_.shape;
    const Rows copy = view_.matrix(expert);
    const Rows by_column{original_.matrix(expert).data, original_.type, original_.stride[2]};
    if (original_.has_unit_stride(1)) {
      transpose(kernels, gathers, by_column, copy, columns, rows);
      return;
    }
    for (Index row = 0; row < rows; ++row) {
      transpose(kernels, gathers, by_column.from(0, row * original_.stride[1]), copy.from(row), columns, 1);
    }
  }

  View original_;
  View view_;
  Buffer copy_;
};

}  // namespace kt
