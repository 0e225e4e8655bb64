#include "formats.h"

#include "dlpack.h"
#include "names.h"

namespace kt::python {
namespace {

Format make_format(std::string_view code, std::string_view scale_type, Index group_rows, Index group_columns,
                   bool zero_points) {
  const Format format{
      parse<Code>("code", code, std::array{"bf16", "fp8", "int8", "int4", "mxfp4"}),
      parse<ScaleType>("type of scale", scale_type, std::array{"float32", "bfloat16", "float16", "e8m0"}), group_rows,
      group_columns, zero_points};
  require_supported(format);
  return format;
}

void store_codes(Layer& layer, Index expert, std::string_view projection, const pybind11::object& codes,
                 const pybind11::object& scales, const pybind11::object& zero_points) {
  const CodedMatrix matrix{view_of(codes), view_of(scales), view_of(zero_points)};
  without_gil([&] { layer.weights().store_codes(expert, parse_projection(projection), matrix); });
}

}  // namespace

void bind_formats(pybind11::module_& module, pybind11::class_<Layer>& layer) {
  pybind11::class_<Format>(module, "Format").def(pybind11::init(&make_format));
  layer.def("store_codes", store_codes);
}

}  // namespace kt::python
