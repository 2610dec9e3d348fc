#include "shardwright/formats/dense_tensor.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "shardwright/core/error.h"
#include "shardwright/core/half.h"
#include "shardwright/formats/json_writer.h"

namespace shardwright {
namespace {

template <typename T, typename Convert = std::identity>
std::vector<double> widen(std::span<const std::byte> bytes, const Convert& convert = {}) {
  std::vector<double> values(bytes.size() / sizeof(T));
  for (size_t i = 0; i < values.size(); ++i) {
    T element;
    std::memcpy(&element, &bytes[i * sizeof(T)], sizeof(T));
    values[i] = static_cast<double>(convert(element));
  }
  return values;
}

}  // namespace

std::vector<double> DenseTensor::values() const {
  if (dtype == "F32") return widen<float>(bytes());
  if (dtype == "F64") return widen<double>(bytes());
  if (dtype == "F16") return widen<uint16_t>(bytes(), fp16_to_float);
  if (dtype == "BF16") return widen<uint16_t>(bytes(), bf16_to_float);
  if (dtype == "I64") return widen<int64_t>(bytes());
  if (dtype == "I32") return widen<int32_t>(bytes());
  if (dtype == "I16") return widen<int16_t>(bytes());
  if (dtype == "I8") return widen<int8_t>(bytes());
  if (dtype == "U8" || dtype == "BOOL") return widen<uint8_t>(bytes());
  refuse("tensor {} is {}, which cannot be read as numbers", in_quotes(name), describe());
}

const DenseTensor* find_tensor(std::span<const DenseTensor> tensors, std::string_view name) {
  const auto found = std::ranges::find(tensors, name, &DenseTensor::name);
  return found == tensors.end() ? nullptr : &*found;
}

DenseTensor read_dense_tensor(const SafetensorsFile& file, const std::string& name) {
  const TensorSpec& spec = file.spec(name);
  const Memory memory = host_device().allocate(spec.size_bytes);
  file.read_bytes(name, 0, {memory.get(), static_cast<size_t>(spec.size_bytes)});
  return {spec, memory.get(), memory};
}

void write_dense_tensors(const std::filesystem::path& path, std::span<const DenseTensor> tensors) {
  JsonWriter keys;
  keys.begin_array(JsonLayout::kOneLine);
  for (const DenseTensor& tensor : tensors) keys.value(tensor.name);
  SafetensorsWriter writer(path, {tensors.begin(), tensors.end()}, {{"keys", keys.end().finish()}});
  for (const DenseTensor& tensor : tensors) writer.append(tensor.name, tensor.bytes());
  writer.commit();
}

}  // namespace shardwright
