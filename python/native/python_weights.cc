#include "shardwright/python/native/python_weights.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <tuple>

#include "shardwright/core/error.h"

namespace shardwright::python {
namespace {

namespace nb = nanobind;

constexpr int64_t kPieceBytes = int64_t{4} << 20;

}  // namespace

PythonWeights::PythonWeights(nb::handle weights)
    : weights_(weights),
      origin_(nb::cast<std::string>(weights.attr("origin"))),
      host_floats_(nb::cast<std::map<std::string, Array>>(weights.attr("host_floats")())) {
  using Spec = std::tuple<std::string, std::string, std::vector<int64_t>, int64_t, int64_t>;
  for (const auto& [name, dtype, shape, bytes, rows] :
       nb::cast<std::vector<Spec>>(weights.attr("specs")())) {
    tensors_[name] = {name, dtype, shape, bytes};
    rows_[name] = rows;
  }
}

std::vector<std::string> PythonWeights::names() const {
  std::vector<std::string> result;
  result.reserve(tensors_.size());
  for (const auto& [name, tensor] : tensors_) result.push_back(name);
  return result;
}

std::vector<TensorSpec> PythonWeights::tensors() const {
  std::vector<TensorSpec> result;
  result.reserve(tensors_.size());
  for (const auto& [name, tensor] : tensors_) result.push_back(tensor);
  return result;
}

std::optional<TensorInfo> PythonWeights::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) return std::nullopt;
  return TensorInfo{found->second.type(), found->second.shape};
}

void PythonWeights::read_rows(const std::string& name, int64_t begin, int64_t count,
                              std::byte* out) const {
  const TensorSpec& tensor = tensors_.at(name);
  if (count == 0 || tensor.size_bytes == 0) return;
  const Array array = [&] {
    const nb::gil_scoped_acquire gil;
    return nb::cast<Array>(weights_.attr("read_bytes")(name, begin, count));
  }();
  const TensorView bytes = view_of_array(array, name);
  const int64_t expected = tensor.size_bytes / rows_.at(name) * count;
  if (bytes.size_bytes() != expected || !bytes.is_contiguous() || bytes.device != DeviceId{}) {
    fail(ErrorKind::kInternal, "{} gave {} for {} of {}, which take {} bytes", printable(origin_),
         describe_tensor(bytes), counted(count, "row"), in_quotes(name), expected);
  }
  std::memcpy(out, bytes.data, expected);
}

std::optional<TensorView> PythonWeights::view_in_memory(const std::string& name) const {
  const auto found = host_floats_.find(name);
  if (found == host_floats_.end()) return std::nullopt;
  return view_of_array(found->second, name);
}

std::optional<TensorInFile> PythonWeights::find_in_file(const std::string& name) const {
  const nb::gil_scoped_acquire gil;
  const nb::object place = weights_.attr("place_in_file")(name);
  if (place.is_none()) return std::nullopt;
  return nb::cast<const BoundFile&>(place[0]).find_in_file(nb::cast<std::string>(place[1]));
}

void PythonWeights::copy_to(const TensorSpec& tensor, SafetensorsWriter& writer) const {
  if (tensor.size_bytes == 0) return;
  const int64_t rows = rows_.at(tensor.name);
  const int64_t row_size = tensor.size_bytes / rows;
  const int64_t step = std::max<int64_t>(kPieceBytes / row_size, 1);
  std::vector<std::byte> piece;
  for (int64_t row = 0; row < rows; row += step) {
    const int64_t count = std::min(step, rows - row);
    piece.resize(count * row_size);
    read_rows(tensor.name, row, count, piece.data());
    writer.append(tensor.name, piece);
  }
}

}  // namespace shardwright::python
