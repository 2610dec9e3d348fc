#include "shardwright/formats/safetensors_header.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include <fmt/ranges.h>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/limits.h"
#include "shardwright/formats/json.h"
#include "shardwright/formats/json_writer.h"

namespace shardwright {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are copied as they are stored");

constexpr int64_t kLengthBytes = sizeof(int64_t);
constexpr std::string_view kMetadataKey = "__metadata__";

struct Dtype {
  std::string_view word;
  int bits;
  ScalarType type = ScalarType::kOther;
};

// A type that is not listed can still be copied; only its size goes unchecked.
constexpr auto kDtypes = std::to_array<Dtype>({
    {"U8", 8, ScalarType::kUInt8},
    {"I32", 32, ScalarType::kInt32},
    {"I64", 64, ScalarType::kInt64},
    {"F16", 16, ScalarType::kFloat16},
    {"BF16", 16, ScalarType::kBFloat16},
    {"F32", 32, ScalarType::kFloat32},
    {"F64", 64, ScalarType::kFloat64},
    {"BOOL", 8},
    {"I8", 8},
    {"F8_E4M3", 8},
    {"F8_E5M2", 8},
    {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8},
    {"F8_E8M0", 8},
    {"I16", 16},
    {"U16", 16},
    {"U32", 32},
    {"U64", 64},
    {"C64", 64},
});

Dtype find_dtype(std::string_view word) {
  const auto* dtype = std::ranges::find(kDtypes, word, &Dtype::word);
  return dtype == kDtypes.end() ? Dtype{word, 0} : *dtype;
}

int64_t bytes_of(int bits, const std::vector<int64_t>& shape) {
  int64_t bytes = bits / 8;
  for (const int64_t size : shape) bytes = saturating_mul(bytes, size);
  return bytes;
}

// The length of the JSON, which is known to be in the file.
int64_t read_header_length(const InputFile& file) {
  const std::string name = in_quotes(file.path().native());
  const std::string start = file.read_text(0, 64);
  if (!starts_like_safetensors(start)) {
    if (const std::string_view kind = recognize_file(start); !kind.empty()) {
      refuse("{} is not a safetensors file; it looks like {}", name, kind);
    }
    if (file.size_bytes() <= kLengthBytes) {
      refuse("{} is truncated, or not a safetensors file: it has only {}", name,
             counted(file.size_bytes(), "byte"));
    }
    refuse("{} is not a safetensors file{}", name,
           start[0] == '{'
               ? "; it looks like JSON, but an index's name must end in .safetensors.index.json"
               : "");
  }
  int64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length > kMaxSafetensorsHeaderBytes) {
    refuse("{} has a header of {} bytes; the limit is {}", name, length,
           kMaxSafetensorsHeaderBytes);
  }
  if (kLengthBytes + length > file.size_bytes()) {
    refuse("{} is truncated: it has {} bytes, but its header alone needs {}", name,
           file.size_bytes(), kLengthBytes + length);
  }
  return length;
}

struct PlacedTensor {
  int64_t begin;
  TensorSpec spec;
};

PlacedTensor parse_tensor(const JsonValue& json) {
  const auto parse_count = [](const JsonValue& count) { return count.as_int64(0); };
  const std::vector<int64_t> range = json.at("data_offsets").as_list(parse_count);
  if (range.size() != 2 || range[0] > range[1]) {
    json.reject("data_offsets is [{}], but must be [begin, end]", fmt::join(range, ", "));
  }
  TensorSpec spec{std::string(json.key()), json.at("dtype").as_string(),
                  json.at("shape").as_list(parse_count), range[1] - range[0]};
  const int bits = dtype_bits(spec.dtype);
  if (bits != 0 && bytes_of(bits, spec.shape) != spec.size_bytes) {
    json.reject("{} takes {} bytes, but data_offsets spans {}", spec.describe(),
                bytes_of(bits, spec.shape), spec.size_bytes);
  }
  return {range[0], std::move(spec)};
}

}  // namespace

int dtype_bits(std::string_view dtype) { return find_dtype(dtype).bits; }

TensorSpec TensorSpec::of(std::string name, ScalarType type, std::vector<int64_t> shape) {
  if (type == ScalarType::kOther) refuse("tensor {} has {}", in_quotes(name), type);
  const Dtype& dtype = *std::ranges::find(kDtypes, type, &Dtype::type);
  const int64_t bytes = bytes_of(dtype.bits, shape);
  return {std::move(name), std::string(dtype.word), std::move(shape), bytes};
}

TensorSpec TensorSpec::of(std::string name, const TensorView& view) {
  return of(std::move(name), view.type, {view.shape().begin(), view.shape().end()});
}

ScalarType TensorSpec::type() const { return find_dtype(dtype).type; }

std::string TensorSpec::describe() const {
  if (type() != ScalarType::kOther) return describe_tensor(type(), shape);
  return fmt::format("{} [{}]", printable(dtype), fmt::join(shape, ", "));
}

SafetensorsHeader read_safetensors_header(const InputFile& file) {
  const int64_t length = read_header_length(file);
  const JsonValue json =
      parse_json(file.read_text(kLengthBytes, length), file.path().native() + ": header");
  SafetensorsHeader header{.data_offset = kLengthBytes + length};
  if (const auto metadata = json.find(kMetadataKey)) {
    for (const JsonValue& entry : metadata->members()) {
      header.metadata.emplace(entry.key(), entry.as_string());
    }
  }
  std::vector<PlacedTensor> tensors;
  for (const JsonValue& member : json.members()) {
    if (member.key() != kMetadataKey) tensors.push_back(parse_tensor(member));
  }
  std::ranges::stable_sort(tensors, {}, [](const PlacedTensor& tensor) {
    return std::pair(tensor.begin, tensor.spec.size_bytes);
  });

  int64_t end = 0;
  for (PlacedTensor& tensor : tensors) {
    if (tensor.begin != end) {
      json.reject("tensor {} starts at byte {}, but the tensors before it end at {}",
                  in_quotes(tensor.spec.name), tensor.begin, end);
    }
    end += tensor.spec.size_bytes;
    header.tensors.push_back(std::move(tensor.spec));
  }
  const int64_t needed = saturating_add(header.data_offset, end);
  if (needed != file.size_bytes()) {
    refuse("{} is {}: it has {} bytes, but its header describes {}",
           in_quotes(file.path().native()), needed > file.size_bytes() ? "truncated" : "too long",
           file.size_bytes(), needed);
  }
  return header;
}

std::string format_safetensors_header(const std::vector<TensorSpec>& tensors,
                                      const Metadata& metadata) {
  JsonWriter json;
  json.begin_object(JsonLayout::kOneLine);
  if (!metadata.empty()) {
    json.key(kMetadataKey).begin_object();
    for (const auto& [key, value] : metadata) json.field(key, value);
    json.end();
  }
  int64_t offset = 0;
  for (const TensorSpec& tensor : tensors) {
    if (tensor.name == kMetadataKey) refuse("a tensor cannot be called {}", kMetadataKey);
    const int64_t end = saturating_add(offset, tensor.size_bytes);
    json.key(tensor.name).begin_object().field("dtype", tensor.dtype).field("shape", tensor.shape);
    json.field("data_offsets", std::array{offset, end}).end();
    offset = end;
  }
  std::string text = json.end().finish();
  const int64_t length = round_up(std::ssize(text), kLengthBytes);
  if (length > kMaxSafetensorsHeaderBytes) {
    refuse("the safetensors header would take {} bytes; the limit is {}", length,
           kMaxSafetensorsHeaderBytes);
  }
  text.resize(length, ' ');
  return text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
}

}  // namespace shardwright
