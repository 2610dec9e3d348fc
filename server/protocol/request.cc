#include "shardwright/server/protocol/request.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <unordered_set>

#include <fmt/ranges.h>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/half.h"
#include "shardwright/core/text.h"

namespace shardwright::server {
namespace {

using enum Datatype::Kind;

constexpr std::array<Datatype, 13> kDatatypes = {{{"BOOL", "BOOL", kBool, 1},
                                                  {"UINT8", "U8", kUnsigned, 1},
                                                  {"UINT16", "U16", kUnsigned, 2},
                                                  {"UINT32", "U32", kUnsigned, 4},
                                                  {"UINT64", "U64", kUnsigned, 8},
                                                  {"INT8", "I8", kSigned, 1},
                                                  {"INT16", "I16", kSigned, 2},
                                                  {"INT32", "I32", kSigned, 4},
                                                  {"INT64", "I64", kSigned, 8},
                                                  {"FP16", "F16", kFloat, 2},
                                                  {"FP32", "F32", kFloat, 4},
                                                  {"FP64", "F64", kFloat, 8},
                                                  {"BF16", "BF16", kFloat, 2}}};

template <typename T>
T as(const Parameter& value, std::string_view name, std::string_view expected) {
  if (const T* typed = std::get_if<T>(&value)) return *typed;
  refuse("parameter {} is {}, but must be {}", in_quotes(name),
         in_quotes(std::visit([](const auto& given) { return fmt::to_string(given); }, value)),
         expected);
}

template <typename Named>
void require_distinct(const std::vector<Named>& tensors, std::string_view what) {
  std::unordered_set<std::string_view> seen;
  for (const Named& tensor : tensors) {
    if (seen.insert(tensor.name).second) continue;
    refuse("the request has {} {} twice", what, in_quotes(tensor.name));
  }
}

}  // namespace

const Datatype& datatype_of(const std::string& dtype) {
  const auto* const found = std::ranges::find(kDatatypes, dtype, &Datatype::dtype);
  if (found == kDatatypes.end()) refuse("the protocol has no datatype for {}", in_quotes(dtype));
  return *found;
}

InputBuilder::InputBuilder(std::string_view name, std::string_view datatype,
                           std::span<const int64_t> shape)
    : datatype_(std::ranges::find(kDatatypes, datatype, &Datatype::name)) {
  tensor_.name = checked_name(name, "an input's name");
  if (datatype_ == kDatatypes.end()) {
    std::vector<std::string_view> names(kDatatypes.size());
    std::ranges::transform(kDatatypes, names.begin(), &Datatype::name);
    refuse_as(
        fmt::format("datatype {} is not one of {}", in_quotes(datatype), fmt::join(names, ", ")));
  }
  if (std::ssize(shape) > kMaxDimensions) {
    refuse_as(fmt::format("its shape has more than {} dimensions", kMaxDimensions));
  }
  int64_t product = 1;
  for (const int64_t size : shape) {
    if (size < 0) refuse_as(fmt::format("shape {} has a negative size", shape));
    product = saturating_mul(product, std::max<int64_t>(size, 1));
  }
  const bool is_empty = std::ranges::count(shape, 0) > 0;
  if (product > (is_empty ? kMaxEmptySize : kUnlimited / 8)) {
    refuse_as(fmt::format("shape {} is too large", shape));
  }
  tensor_.dtype = datatype_->dtype;
  tensor_.shape.assign(shape.begin(), shape.end());
  tensor_.size_bytes = is_empty ? 0 : product * datatype_->bytes;
}

void InputBuilder::refuse_as(std::string_view what) const {
  refuse("input {}: {}", in_quotes(tensor_.name), what);
}

void InputBuilder::refuse_element(int64_t index, std::string_view text) const {
  refuse_as(fmt::format("element {} is {}, which {} cannot hold", index, in_quotes(text),
                        datatype_->name));
}

void InputBuilder::refuse_count(std::string_view given) const {
  refuse_as(fmt::format("{} {} needs {} in {}, but it has {}", datatype_->name, tensor_.shape,
                        counted(elements(), "element"), counted(tensor_.size_bytes, "byte"),
                        given));
}

DenseTensor InputBuilder::from_bytes(std::string_view bytes) && {
  if (std::ssize(bytes) != tensor_.size_bytes) refuse_count(counted(std::ssize(bytes), "byte"));
  for (int64_t i = 0; datatype_->kind == kBool && i < std::ssize(bytes); ++i) {
    if (const auto byte = static_cast<uint8_t>(bytes[i]); byte > 1)
      refuse_element(i, std::to_string(byte));
  }
  allocate();
  std::ranges::copy(std::as_bytes(std::span(bytes)), data_);
  return std::move(tensor_);
}

void InputBuilder::allocate() {
  const Memory memory = host_device().allocate(tensor_.size_bytes);
  tensor_.data = data_ = memory.get();
  tensor_.owner = memory;
}

bool InputBuilder::set(int64_t index, int64_t value) {
  if (value >= 0) return set(index, static_cast<uint64_t>(value));
  const auto [name, dtype, kind, bytes] = *datatype_;
  if (kind != kSigned || value < INT64_MIN >> (64 - 8 * bytes)) return false;
  std::memcpy(data_ + index * bytes, &value, bytes);
  return true;
}

bool InputBuilder::set(int64_t index, uint64_t value) {
  const auto [name, dtype, kind, bytes] = *datatype_;
  const uint64_t most =
      kind == kBool ? 1 : UINT64_MAX >> (64 - 8 * bytes + (kind == kSigned ? 1 : 0));
  if (kind == kFloat || value > most) return false;
  std::memcpy(data_ + index * bytes, &value, bytes);
  return true;
}

bool InputBuilder::set(int64_t index, double value) {
  if (datatype_->kind != kFloat) {
    // From 2^53 up, whoever wrote an id as a float may have rounded it.
    return std::abs(value) < 0x1p53 && value == std::floor(value) &&
           set(index, static_cast<int64_t>(value));
  }
  const auto store = [&](auto bits, double stored) {
    std::memcpy(data_ + index * int64_t{sizeof(bits)}, &bits, sizeof(bits));
    return std::isfinite(stored) || !std::isfinite(value);
  };
  if (datatype_->bytes == 8) return store(value, value);
  const auto single = static_cast<float>(value);
  if (datatype_->bytes == 4) return store(single, single);
  if (datatype_->name == "FP16")
    return store(float_to_fp16(single), fp16_to_float(float_to_fp16(single)));
  return store(float_to_bf16(single), bf16_to_float(float_to_bf16(single)));
}

void set_parameter(InferRequest& request, std::string_view name, const Parameter& value) {
  if (name == "keys") {
    request.keys = as<std::string_view>(value, name, "names joined by commas");
  } else if (name == "timeout") {
    request.timeout_us = as<int64_t>(value, name, "a whole number of microseconds");
    if (request.timeout_us < 0)
      refuse("parameter 'timeout' is {}, which is negative", request.timeout_us);
  } else if (name == "binary_data_output") {
    request.has_binary_outputs = as<bool>(value, name, "true or false");
  }
}

void set_parameter(RequestedOutput& output, std::string_view name, const Parameter& value) {
  if (name == "binary_data") output.is_binary = as<bool>(value, name, "true or false");
  // Ignoring these would give another answer than the client expects.
  if ((name == "classification" && value != Parameter(int64_t{0})) ||
      name == "shared_memory_region") {
    refuse("the server does not support an output's parameter {}", in_quotes(name));
  }
}

void check_tensor_count(int64_t count) {
  if (count <= kMaxTensors) return;
  reject(Code::kTooLarge, "a request may list at most {} inputs, and as many outputs", kMaxTensors);
}

std::string checked_name(std::string_view name, std::string_view what) {
  if (std::ssize(name) <= kMaxNameBytes) return std::string(name);
  refuse("{} is {}, which is longer than {} bytes", what, in_quotes(name), kMaxNameBytes);
}

void check_names(const InferRequest& request) {
  require_distinct(request.inputs, "input");
  require_distinct(request.outputs, "output");
}

}  // namespace shardwright::server
