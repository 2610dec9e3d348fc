// An inference request and its response, and the rules that every decoder applies.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "shardwright/formats/dense_tensor.h"
#include "shardwright/server/protocol/status.h"

namespace shardwright::server {

// docs/server.md lists these for users.
inline constexpr int64_t kMaxTensors = 16'384;  // Inputs, and outputs.
inline constexpr int64_t kMaxDimensions = 16;
inline constexpr int64_t kMaxNameBytes = 1024;     // Of a tensor, a model or a request's id.
inline constexpr int64_t kMaxEmptySize = 1 << 20;  // The product of the sizes that are not 0.

struct RequestedOutput {
  std::string name;
  std::optional<bool> is_binary;
};

struct InferRequest {
  std::string model;
  std::string version;  // Empty: the one that is serving.
  std::string id;
  std::vector<DenseTensor> inputs;       // They own their memory, and their names differ.
  std::vector<RequestedOutput> outputs;  // Empty: all.
  std::optional<std::string> keys;
  int64_t timeout_us = 0;  // 0: none.
  bool has_binary_outputs = false;
};

struct InferResponse {
  std::string version;
  std::vector<DenseTensor> outputs;  // As the request lists them.
};

struct Datatype {
  enum class Kind { kBool, kUnsigned, kSigned, kFloat };

  std::string_view name;   // The protocol's: "FP32".
  std::string_view dtype;  // That of safetensors: "F32".
  Kind kind;
  int64_t bytes;
};

const Datatype& datatype_of(const std::string& dtype);

// An input whose description has been checked, and that has no memory yet.
class InputBuilder {
 public:
  InputBuilder(std::string_view name, std::string_view datatype, std::span<const int64_t> shape);

  const TensorSpec& spec() const { return tensor_; }
  const Datatype& datatype() const { return *datatype_; }
  int64_t elements() const { return tensor_.size_bytes / datatype_->bytes; }

  // Throws "input 'x': <what>".
  [[noreturn]] void refuse_as(std::string_view what) const;
  [[noreturn]] void refuse_element(int64_t index, std::string_view text) const;
  [[noreturn]] void refuse_count(std::string_view given) const;

  // Either this, with little-endian elements,
  DenseTensor from_bytes(std::string_view bytes) &&;

  // or these. The setters return false for a value that the type cannot hold.
  void allocate();
  [[nodiscard]] bool set(int64_t index, int64_t value);
  [[nodiscard]] bool set(int64_t index, uint64_t value);
  [[nodiscard]] bool set(int64_t index, double value);
  DenseTensor finish() && { return std::move(tensor_); }

 private:
  const Datatype* datatype_;
  DenseTensor tensor_;
  std::byte* data_ = nullptr;
};

using Parameter = std::variant<bool, int64_t, double, std::string_view>;

// Both ignore names that they do not know, as clients expect.
void set_parameter(InferRequest& request, std::string_view name, const Parameter& value);
void set_parameter(RequestedOutput& output, std::string_view name, const Parameter& value);

void check_tensor_count(int64_t count);
std::string checked_name(std::string_view name, std::string_view what);
// The last step of decoding.
void check_names(const InferRequest& request);

}  // namespace shardwright::server
