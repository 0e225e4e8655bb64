#include "support/tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace kt::test {
namespace {

constexpr Index kMargin = 256;
constexpr std::uint8_t kNanByte = 0xff;

}  // namespace

double Random::uniform() {
  state_ = state_ * 6364136223846793005 + 1442695040888963407;
  return static_cast<double>((state_ ^ state_ >> 29) * 0xbf58476d1ce4e5b9 >> 11) * 0x1p-53;
}

Index Random::below(Index limit) { return static_cast<Index>(uniform() * static_cast<double>(limit)); }

Values Random::floats(Index count, double deviation) {
  Values values(count);
  for (double& value : values) value = static_cast<float>((uniform() + uniform() + uniform() - 1.5) * 2 * deviation);
  return values;
}

Values Random::bf16(Index count, double deviation) {
  Values values = floats(count, deviation);
  for (double& value : values) value = to_float(to_bf16(static_cast<float>(value)));
  return values;
}

Tensor::Tensor(DType type, const std::vector<Index>& shape, Layout layout) {
  view_.type = type;
  view_.dims = static_cast<int>(shape.size());
  std::ranges::copy(shape, view_.shape.begin());
  std::vector<int> fastest_first;
  for (int dim = view_.dims - 1; dim >= 0; --dim) fastest_first.push_back(dim);
  if (layout == Layout::kTransposed) std::swap(fastest_first[0], fastest_first[1]);
  if (layout == Layout::kExpertFastest) fastest_first = {0, 2, 1};
  Index elements = 1;
  for (const int dim : fastest_first) {
    view_.stride[dim] = elements;
    elements *= shape[dim] + (layout == Layout::kPadded ? 3 : 0);
  }
  bytes_.assign(elements * size_of(type) + 2 * kMargin, kNanByte);
}

Tensor::Tensor(DType type, const std::vector<Index>& shape, const Values& values, Layout layout)
    : Tensor(type, shape, layout) {
  const View to = view();
  Index next = 0;
  for (const Index offset : offsets()) {
    const auto value = static_cast<float>(values.at(next++));
    if (type == DType::kBf16) {
      static_cast<Bf16*>(to.data)[offset] = to_bf16(value);
    } else {
      static_cast<float*>(to.data)[offset] = value;
    }
  }
}

View Tensor::view() const {
  View view = view_;
  if (view) view.data = const_cast<std::uint8_t*>(bytes_.data()) + kMargin;
  return view;
}

std::vector<Index> Tensor::offsets() const {
  std::vector<Index> offsets(view_ ? 1 : 0);
  for (int dim = 0; dim < view_.dims; ++dim) {
    std::vector<Index> deeper;
    deeper.reserve(offsets.size() * view_.shape[dim]);
    for (const Index offset : offsets) {
      for (Index i = 0; i < view_.shape[dim]; ++i) deeper.push_back(offset + i * view_.stride[dim]);
    }
    offsets = std::move(deeper);
  }
  return offsets;
}

Values Tensor::values() const {
  const View from = view();
  Values values;
  for (const Index offset : offsets()) {
    values.push_back(from.type == DType::kBf16 ? to_float(static_cast<const Bf16*>(from.data)[offset])
                                               : static_cast<const float*>(from.data)[offset]);
  }
  return values;
}

bool Tensor::surroundings_are_intact() const {
  std::vector<std::uint8_t> bytes = bytes_;
  const Index size = size_of(view_.type);
  for (const Index offset : offsets()) std::memset(&bytes[kMargin + offset * size], kNanByte, size);
  return std::ranges::count(bytes, kNanByte) == std::ssize(bytes);
}

double relative_error(const Values& got, const Values& wanted) {
  if (got.size() != wanted.size()) return INFINITY;
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    error += (got[i] - wanted[i]) * (got[i] - wanted[i]);
    norm += wanted[i] * wanted[i];
  }
  if (error == 0) return 0;
  return std::isnan(error) ? INFINITY : std::sqrt(error / norm);
}

}  // namespace kt::test
