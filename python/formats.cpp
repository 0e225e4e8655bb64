#include "formats.h"

#include "dlpack.h"
#include "names.h"
#include "quant/gguf_rows.h"

namespace kt::python {
namespace {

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

void store_codes(Layer& layer, Index expert, std::string_view projection, const pybind11::object& codes,
                 const pybind11::object& scales, const pybind11::object& zero_points, const pybind11::object& factors,
                 const pybind11::object& column_groups) {
  const CodedMatrix matrix{view_of(codes), view_of(scales), view_of(zero_points), view_of(factors),
                           view_of(column_groups)};
  without_gil([&] { layer.weights().store_codes(expert, parse_projection(projection), matrix); });
}

void store_gguf(Layer& layer, Index expert, std::string_view name, const pybind11::object& rows,
                const pybind11::object& codebook) {
  const View view = view_of(rows);
  const View entries = view_of(codebook);
  const Projection projection = parse_projection(name);
  const ExpertShape& shape = layer.weights().shape();
  const auto split = [&] {
    Runtime::Lease lease(layer.weights().runtime());
    return split_gguf_rows(lease, concat("the ", name, " weight of expert ", expert), shape.format_of(projection), view,
                           entries, shape.out(projection), shape.in(projection));
  };
  without_gil([&] { layer.weights().store_codes(expert, projection, split().matrix); });
}

}  // namespace

void bind_formats(pybind11::module_& module, pybind11::class_<Layer>& layer) {
  pybind11::class_<Format>(module, "Format").def(pybind11::init(&make_format));
  layer.def("store_codes", store_codes);
  layer.def("store_gguf", store_gguf, pybind11::arg("expert"), pybind11::arg("projection"), pybind11::arg("rows"),
            pybind11::arg("codebook") = pybind11::none());
}

}  // namespace kt::python
