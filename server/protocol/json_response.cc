#include <array>
#include <charconv>
#include <cmath>
#include <cstring>

#include <fmt/ranges.h>

#include "shardwright/core/half.h"
#include "shardwright/formats/json_writer.h"
#include "shardwright/server/protocol/json_codec.h"

namespace shardwright::server {
namespace {

std::string json_string(std::string_view text) { return JsonWriter().value(text).finish(); }

template <typename Number>
void append_number(Number number, std::string& out) {
  if constexpr (std::is_floating_point_v<Number>) {
    if (!std::isfinite(number)) {  // JSON has no words for these, so they are protobuf's.
      out += std::isnan(number) ? "\"NaN\"" : number > 0 ? "\"Infinity\"" : "\"-Infinity\"";
      return;
    }
  }
  std::array<char, 32> digits;
  out.append(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
}

void append_element(const Datatype& type, const std::byte* element, std::string& out) {
  uint64_t bits = 0;
  std::memcpy(&bits, element, type.bytes);
  const int64_t unused_bits = 64 - 8 * type.bytes;
  switch (type.kind) {
    case Datatype::Kind::kBool:
      out += bits != 0 ? "true" : "false";
      return;
    case Datatype::Kind::kUnsigned:
      return append_number(bits, out);
    case Datatype::Kind::kSigned:
      return append_number(static_cast<int64_t>(bits << unused_bits) >> unused_bits, out);
    case Datatype::Kind::kFloat:
      if (type.bytes == 8) return append_number(std::bit_cast<double>(bits), out);
      if (type.bytes == 4)
        return append_number(std::bit_cast<float>(static_cast<uint32_t>(bits)), out);
      return append_number((type.name == "FP16" ? fp16_to_float : bf16_to_float)(bits), out);
  }
}

bool is_binary(const InferRequest& request, size_t output) {
  if (request.outputs.empty()) return request.has_binary_outputs;
  return request.outputs[output].is_binary.value_or(request.has_binary_outputs);
}

}  // namespace

int64_t json_encoding_bytes(const InferRequest& request, const InferResponse& response) {
  constexpr int64_t kDescriptionBytes = 256;
  int64_t bytes = kDescriptionBytes + std::ssize(request.model) + std::ssize(request.id);
  for (size_t o = 0; o < response.outputs.size(); ++o) {
    const DenseTensor& tensor = response.outputs[o];
    const int64_t width = datatype_of(tensor.dtype).bytes;
    const int64_t characters = width == 8 ? 25 : 16;  // As in "-1.17549435e-38,".
    bytes += kDescriptionBytes + std::ssize(tensor.name) +
             (is_binary(request, o) ? tensor.size_bytes : tensor.size_bytes / width * characters);
  }
  return bytes;
}

HttpBody encode_json_response(const InferRequest& request, const InferResponse& response) {
  HttpBody body{fmt::format(R"({{"model_name":{},"model_version":"{}","id":{},"outputs":[)",
                            json_string(request.model), response.version, json_string(request.id))};
  std::string& out = body.bytes;
  out.reserve(json_encoding_bytes(request, response));
  std::vector<const DenseTensor*> binary;
  for (size_t o = 0; o < response.outputs.size(); ++o) {
    const DenseTensor& tensor = response.outputs[o];
    const Datatype& type = datatype_of(tensor.dtype);
    out += fmt::format(R"({}{{"name":{},"datatype":"{}","shape":[{}],)", o == 0 ? "" : ",",
                       json_string(tensor.name), type.name, fmt::join(tensor.shape, ","));
    if (is_binary(request, o)) {
      out += fmt::format(R"("parameters":{{"binary_data_size":{}}}}})", tensor.size_bytes);
      binary.push_back(&tensor);
      continue;
    }
    out += R"("data":[)";
    for (int64_t at = 0; at < tensor.size_bytes; at += type.bytes) {
      if (at > 0) out += ',';
      append_element(type, tensor.data + at, out);
    }
    out += "]}";
  }
  out += "]}";
  if (!binary.empty()) body.json_bytes = std::ssize(out);
  for (const DenseTensor* tensor : binary) {
    out.append(reinterpret_cast<const char*>(tensor->data), tensor->size_bytes);
  }
  return body;
}

}  // namespace shardwright::server
