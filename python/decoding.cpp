// The dense layers for one step of generation. An op of PyTorch's costs more than most of these kernels, so each takes
// its tensors in the shapes that transformers gives them, and returns its result as a new capsule.
#include <cstring>

#include "base/buffer.h"
#include "bindings.h"
#include "dense/linear.h"
#include "dense/one_query.h"
#include "dense/tokens.h"
#include "kernels/tiers.h"
#include "linear_tier.h"
#include "weights/store.h"

namespace kt::python {
namespace {

py::capsule new_bf16(std::vector<Index> shape) { return empty_tensor(std::move(shape), {}, "bfloat16"); }

// A dense tensor as [rows, its last dimension].
View as_rows(const Array& array) {
  const Index width = array.shape.back();
  Index rows = 1;
  for (const Index size : std::span(array.shape).first(array.shape.size() - 1)) rows *= size;
  return View::dense(array.inner.data, array.inner.type, {rows, width});
}

// [batch, heads, 1, width] without its third dimension.
View as_token(const Array& array) {
  const View& inner = array.inner;
  require(array.shape.size() == 4 && inner.shape[1] == 1, "heads must be [batch, heads, 1, width]");
  return {inner.data,
          inner.type,
          3,
          {array.count, inner.shape[0], inner.shape[2]},
          {array.stride, inner.stride[0], inner.stride[2]}};
}

// `x` is dense. The weights are `packed`, or else `plain`.
py::capsule decode_linear(Runtime& runtime, const py::handle& x, const View& plain, const View& bias, const View& a,
                          const View& b, const WeightStore* packed, float scale, bool int8_products) {
  require(packed == nullptr || packed->layout().spec().dense, "these packed weights are not a linear layer's");
  Array input = array_of(x);
  const View rows = as_rows(input);
  input.shape.back() = packed != nullptr ? packed->matrix(0, 0, 0).out() : plain.shape[0];
  py::capsule result = new_bf16(input.shape);
  const View y = as_rows(array_of(result));
  without_gil([&] {
    const auto lock = packed != nullptr ? packed->lock_complete() : std::shared_lock<std::shared_mutex>();
    const Matrix weights = packed != nullptr ? packed->matrix(0, 0, 0) : plain_weights(plain);
    const Buffer projected(rows.shape[0] * a.shape[0] * size_of(DType::kF32));
    linear_forward(runtime, linear_tier(int8_products), {weights, bias, a, b, scale}, rows,
                   View::dense(projected.as<float>(), DType::kF32, {rows.shape[0], a.shape[0]}), y);
  });
  return result;
}

// `x` is dense.
py::capsule decode_norm(Runtime& runtime, const py::handle& x, const View& weights, float offset, float epsilon) {
  const Array input = array_of(x);
  py::capsule result = new_bf16(input.shape);
  const auto as_heads = [](const View& rows) {
    return View::dense(rows.data, rows.type, {1, rows.shape[0], rows.shape[1]});
  };
  const View y = as_heads(as_rows(array_of(result)));
  without_gil([&] { rms_norm(runtime, active_tier(), {weights, offset, epsilon}, as_heads(as_rows(input)), {}, y); });
  return result;
}

// The first of the `copies` that lie side by side in [batch or 1, 1, angles]. Empty unless they are all the same.
View first_copy(const View& angles, Index copies) {
  require(angles.dims == 3 && angles.has_unit_stride(2) && copies > 0, "angles must be [batch, 1, angles]");
  const Index pairs = angles.shape[2] / copies;
  for (Index sequence = 0; sequence < angles.shape[0]; ++sequence) {
    const Rows row = angles.matrix(sequence);
    if (std::memcmp(row.data, row.from(0, pairs).data, (copies - 1) * pairs * size_of(angles.type)) != 0) return {};
  }
  return {angles.data, angles.type, 2, {angles.shape[0], pairs}, {angles.stride[0], 1}};
}

// The rotated queries and keys, or nothing if the copies of an angle differ.
std::vector<py::capsule> decode_rotary(Runtime& runtime, const py::handle& queries, const py::handle& keys,
                                       const View& cosines, const View& sines, Index copies, bool interleaved) {
  const Rotation rotation{first_copy(cosines, copies), first_copy(sines, copies), interleaved, false};
  std::vector<py::capsule> results;
  if (!rotation.cosines || !rotation.sines) return results;
  for (const Array& heads : {array_of(queries), array_of(keys)}) {
    const View to = as_token(array_of(results.emplace_back(new_bf16(heads.shape))));
    without_gil([&] { rotate(runtime, active_tier(), rotation, as_token(heads), to); });
  }
  return results;
}

CachedHeads cached_heads(const py::handle& capsule) {
  const Array array = array_of(capsule);
  require(array.shape.size() == 4, "keys and values must be [batch, heads, length, width]");
  return {array.inner, array.count, array.stride};
}

// The result is [batch, 1, heads, width].
py::capsule decode_attention(Runtime& runtime, const py::handle& queries, const py::handle& keys,
                             const py::handle& values, const py::handle& mask, const View& sinks, float scale) {
  const OneQuery attention{.queries = as_token(array_of(queries)),
                           .keys = cached_heads(keys),
                           .values = cached_heads(values),
                           .mask = mask.is_none() ? View() : as_token(array_of(mask)),
                           .sinks = sinks,
                           .scale = scale};
  const auto [batch, heads, depth] = attention.queries.shape;
  const Index width = attention.values.first.shape[2];
  py::capsule result = new_bf16({batch, 1, heads, width});
  const View output = View::dense(array_of(result).inner.data, DType::kBf16, {batch, heads, width});
  without_gil([&] { attend_one_query(runtime, active_tier(), attention, output); });
  return result;
}

// The keys and values of these dictionaries and the items of these lists, with a None after each table.
void for_each_item(const py::list& tables, const auto& visit) {
  const std::span all(PySequence_Fast_ITEMS(tables.ptr()), tables.size());
  for (const PyObject* table : all) __builtin_prefetch(table);
  for (PyObject* table : all) {
    if (PyList_Check(table)) {
      for (Py_ssize_t i = 0; i < PyList_GET_SIZE(table); ++i) visit(PyList_GET_ITEM(table, i));
    } else {
      require(PyDict_Check(table), "a table must be a dict or a list");
      PyObject* key = nullptr;
      PyObject* value = nullptr;
      for (Py_ssize_t place = 0; PyDict_GET_SIZE(table) > 0 && PyDict_Next(table, &place, &key, &value) != 0;) {
        visit(key);
        visit(value);
      }
    }
    visit(Py_None);
  }
}

py::list contents_of(const py::list& tables) {
  py::list items;
  for_each_item(tables, [&](PyObject* item) { items.append(py::handle(item)); });
  return items;
}

// A layer's weights push all else out of the caches, so Python would wait for memory at each of the objects. This
// reads only their addresses.
bool still_hold(const py::list& tables, const py::list& contents) {
  const std::span before(PySequence_Fast_ITEMS(contents.ptr()), contents.size());
  std::size_t next = 0;
  bool is_same = true;
  for_each_item(tables, [&](PyObject* item) {
    is_same &= next < before.size() && before[next] == item;
    ++next;
  });
  return is_same && next == before.size();
}

}  // namespace

void bind_decoding(py::module_& module) {
  module.def("decode_linear", decode_linear);
  module.def("decode_norm", decode_norm);
  module.def("decode_rotary", decode_rotary);
  module.def("decode_attention", decode_attention);
  module.def("contents_of", contents_of);
  module.def("still_hold", still_hold);
}

}  // namespace kt::python
