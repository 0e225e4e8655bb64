// Formats, and the store of packed weights.
#include "bindings.h"
#include "dlpack.h"
#include "kernels/tiers.h"
#include "names.h"
#include "weights/store.h"

namespace kt::python {
namespace {

namespace py = pybind11;

Format make_format(std::string_view code, std::string_view scale_type, Index group_rows, Index group_columns,
                   bool zero_points, bool reordered) {
  const Format format{parse<Code>("code", code,
                                  std::array{"bf16", "fp8", "int8", "int4", "mxfp4", "int2", "int3", "int5", "int6",
                                             "iq4", "nvfp4", "iq2", "iq3_xxs", "iq3_s"}),
                      parse<ScaleType>("type of scale", scale_type,
                                       std::array{"float32", "bfloat16", "float16", "e8m0", "float16_pair", "int8",
                                                  "uint8_pair", "uint4_pair", "odd4", "signed_odd4", "e4m3"}),
                      group_rows,
                      group_columns,
                      zero_points,
                      reordered};
  require_supported(format);
  return format;
}

std::unique_ptr<WeightStore> make_linear_store(const Format& format, Index out, Index in, int threads, int pools) {
  std::unique_ptr<WeightStore> store;
  without_gil([&] {
    store = std::make_unique<WeightStore>(LayerSpec{.projections = {{"linear", format, out, in}}, .dense = true},
                                          Runtime::get({threads, pools, {}}), active_tier());
  });
  return store;
}

int projection_named(const WeightStore& store, std::string_view name) {
  const auto& projections = store.layout().spec().projections;
  const auto found = std::ranges::find(projections, name, &ProjectionSpec::name);
  require(found != projections.end(), "unknown projection \"", name, "\"");
  return static_cast<int>(found - projections.begin());
}

// Binds a member of WeightStore that takes tensors of one expert.
template <auto Member, class... Capsules>
void with_views(WeightStore& store, Index expert, std::string_view projection, const Capsules&... capsules) {
  const auto arguments = std::tuple(&store, expert, projection_named(store, projection), view_of(capsules)...);
  without_gil([&] { std::apply(Member, arguments); });
}

void store_codes(WeightStore& store, Index expert, std::string_view projection,
                 const std::array<py::object, 5>& parts) {
  const CodedMatrix matrix{view_of(parts[0]), view_of(parts[1]), view_of(parts[2]), view_of(parts[3]),
                           view_of(parts[4])};
  without_gil([&] { store.store_codes(expert, projection_named(store, projection), matrix); });
}

std::vector<float> unpack_bias(const WeightStore& store, Index expert, std::string_view projection) {
  std::vector<float> bias;
  without_gil([&] { bias = store.unpack_bias(expert, projection_named(store, projection)); });
  return bias;
}

py::list segments(const WeightStore& store) {
  py::list views;
  for (const auto segment : store.segments()) {
    const void* data = segment.empty() ? "" : static_cast<const void*>(segment.data());
    views.append(py::memoryview::from_memory(data, std::ssize(segment)));
  }
  return views;
}

void map_file(WeightStore& store, int file, const std::vector<Index>& offsets) {
  without_gil([&] { store.map(file, offsets); });
}

void require_complete(const WeightStore& store) {
  without_gil([&] { const auto lock = store.lock_complete(); });
}

}  // namespace

void bind_weights(py::module_& module) {
  module.attr("PACKED_LAYOUT_VERSION") = kPackedLayoutVersion;
  py::class_<Format>(module, "Format").def(py::init(&make_format));
  py::class_<WeightStore>(module, "WeightStore")
      .def(py::init(&make_linear_store))
      .def_property_readonly("bytes", &WeightStore::bytes)
      .def("store", with_views<&WeightStore::store, py::object>)
      .def("store_codes", store_codes)
      .def("store_gguf", with_views<&WeightStore::store_gguf, py::object, py::object>)
      .def("store_bias", with_views<&WeightStore::store_bias, py::object>)
      .def("unpack", with_views<&WeightStore::unpack, py::object>)
      .def("unpack_bias", unpack_bias)
      .def("segments", segments)
      .def("map", map_file)
      .def("require_complete", require_complete);
}

}  // namespace kt::python
