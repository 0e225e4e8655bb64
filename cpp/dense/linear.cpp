#include "dense/linear.h"

#include <vector>

#include "base/buffer.h"
#include "base/error.h"
#include "base/random.h"
#include "dense/shared_product.h"
#include "dense/tensors.h"
#include "dense/thin_product.h"

namespace kt {
namespace {

// A layer's adapter for one call, checked.
class LinearAdapter {
 public:
  LinearAdapter(const Linear& linear, const View& projected, Index rows) {
    if (!linear.a) return;
    rank = linear.a.shape[0];
    require(rank > 0, "an adapter's rank must be positive");
    require(linear.dropout >= 0 && linear.dropout < 1, "dropout must be at least 0 and below 1");
    a = Matrix::plain(float_rows("A", linear.a, rank, linear.weights.in()), rank, linear.weights.in());
    b = Matrix::plain(float_rows("B", linear.b, linear.weights.out(), rank), linear.weights.out(), rank);
    require_dense("projected", projected, DType::kF32, {rows, rank});
    scale = linear.scale / (1 - linear.dropout);
    if (linear.dropout == 0) return;
    for (Index row = 0; row < rows; ++row) keys_.push_back(dropout_key(linear.seed, row));
    mask = {keys_.data(), 0, dropout_threshold(linear.dropout)};
  }

  explicit operator bool() const { return rank > 0; }

  Index rank = 0;
  Matrix a;
  Matrix b;
  float scale = 0;
  DropMask mask;

 private:
  std::vector<std::uint32_t> keys_;
};

Rows rows_of(const Matrix& plain) {
  return plain.submatrix(Direction::kForward, plain.out_blocks(), {0, plain.in()}).rows;
}

// FP32 inputs and weights would have to be rounded first, and dropout needs a mask.
bool is_thin(const Linear& linear, const View& x) {
  return x.shape[0] > 0 && x.shape[0] <= kMostThinRows && x.type == DType::kBf16 && linear.weights.is_plain() &&
         rows_of(linear.weights).type == DType::kBf16 && linear.dropout == 0;
}

void forward_thin(Runtime::Lease& lease, const Kernels& kernels, const Matrix& weights, const LinearAdapter& adapter,
                  const View& x, Rows projected, const float* bias, Rows y) {
  const Index rows = x.shape[0];
  const Index in = weights.in();
  const Index row_bytes = odd_lines(in * size_of(DType::kF32));
  const Rows wide{lease.scratch(kAllPools, rows * row_bytes), DType::kF32, row_bytes / size_of(DType::kF32)};
  kernels.copy(x.rows(), wide, rows, in, in, 1);
  ThinProduct product{{{wide, rows_of(weights), in}, {}}, rows, weights.out(), {}};
  if (adapter) {
    const ThinProduct to_rank{{{wide, rows_of(adapter.a), in}, {}}, rows, adapter.rank, {}};
    multiply_thin(lease, kernels, "linear.adapters", to_rank, projected, adapter.scale);
    product.terms[1] = {projected, rows_of(adapter.b), adapter.rank};
  }
  multiply_thin(lease, kernels, "linear.forward", product, y, 1, bias);
}

}  // namespace

Matrix plain_weights(const View& matrix) {
  const auto [out, in, unused] = matrix.shape;
  require(out > 0 && in > 0, "weights must not be empty");
  return Matrix::plain(float_rows("weights", matrix, out, in), out, in);
}

void linear_forward(Runtime& runtime, const Kernels& kernels, const Linear& linear, const View& x,
                    const View& projected, const View& y) {
  const Index rows = x.shape[0];
  const Index out = linear.weights.out();
  const Rows inputs = float_rows("x", x, rows, linear.weights.in());
  const Rows outputs = float_rows("y", y, rows, out);
  const LinearAdapter adapter(linear, projected, rows);
  std::array terms{x_wt(inputs, linear.weights), x_wt(projected.rows(), adapter.b)};
  std::vector<float> bias;
  if (linear.bias) {
    bias = widened(kernels, "bias", linear.bias, out, round_up(out, kPanel));
    terms[0].bias = bias.data();
  }

  Runtime::Lease lease(runtime);
  if (is_thin(linear, x))
    return forward_thin(lease, kernels, linear.weights, adapter, x, projected.rows(), terms[0].bias, outputs);
  if (adapter) {
    Term term = x_wt(inputs, adapter.a);
    term.a_mask = adapter.mask;
    const SharedProduct product{{&term, 1}, rows, adapter.rank, projected.rows(), adapter.scale};
    multiply_shared(lease, kernels, "linear.adapters", {&product, 1});
  }
  const SharedProduct product{std::span(terms).first(adapter ? 2 : 1), rows, out, outputs};
  multiply_shared(lease, kernels, "linear.forward", {&product, 1});
}

void linear_backward(Runtime& runtime, const Kernels& kernels, const Linear& linear, const View& x,
                     const View& projected, const View& grad_y, const LinearGradients& gradients) {
  const Index rows = grad_y.shape[0];
  const Index in = linear.weights.in();
  const Index out = linear.weights.out();
  require(rows > 0, "grad_y must have rows");
  const Rows grads = float_rows("grad_y", grad_y, rows, out);
  const LinearAdapter adapter(linear, projected, rows);
  require(adapter || !(gradients.a || gradients.b), "there is no adapter to have a gradient");
  const Buffer returned_memory(rows * adapter.rank * size_of(DType::kF32));
  const Rows returned{returned_memory.as<float>(), DType::kF32, adapter.rank};  // scale grad_y B
  const Matrix inputs =
      gradients.a || gradients.weights ? Matrix::plain(float_rows("x", x, rows, in), rows, in) : Matrix();

  const Term to_returned = dy_w(grads, adapter.b);
  const Term to_b = dyt_x(projected.rows(), Matrix::plain(grads, rows, out));
  Term to_a = dyt_x(returned, inputs);
  to_a.b_mask = adapter.mask;
  std::array to_x{dy_w(grads, linear.weights), dy_w(returned, adapter.a)};
  to_x[1].mask = adapter.mask;
  const Term to_weights = dyt_x(grads, inputs);

  std::vector<SharedProduct> first;
  std::vector<SharedProduct> second;
  if (gradients.b) {
    const Rows target = float_rows("the gradient of B", gradients.b, out, adapter.rank);
    first.push_back({.terms = {&to_b, 1}, .rows = adapter.rank, .width = out, .target = target, .transposes = true});
  }
  if (adapter && (gradients.x || gradients.a))
    first.push_back({{&to_returned, 1}, rows, adapter.rank, returned, adapter.scale});
  if (gradients.a)
    second.push_back({{&to_a, 1}, adapter.rank, in, float_rows("the gradient of A", gradients.a, adapter.rank, in)});
  if (gradients.weights) {
    const Rows target = float_rows("the weights' gradient", gradients.weights, out, in);
    second.push_back(
        {.terms = {&to_weights, 1}, .rows = out, .width = in, .target = target, .adds = gradients.adds_to_weights});
  }
  if (gradients.x)
    second.push_back(
        {std::span(to_x).first(adapter ? 2 : 1), rows, in, float_rows("the gradient of x", gradients.x, rows, in)});

  Runtime::Lease lease(runtime);
  multiply_shared(lease, kernels, "linear.adapters", first);
  multiply_shared(lease, kernels, "linear.backward", second);
}

}  // namespace kt
