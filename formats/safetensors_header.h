// The header of a safetensors file. A file is a little-endian 64-bit length, that many bytes of
// JSON which give each tensor's type, shape and byte range, and then the tensors with no gaps.

#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "shardwright/core/tensor_view.h"
#include "shardwright/formats/input_file.h"

namespace shardwright {

using Metadata = std::map<std::string, std::string, std::less<>>;

// A tensor of any type and rank, as a header describes it.
struct TensorSpec {
  std::string name;
  std::string dtype;  // The format's word: "F32", "BF16", "BOOL".
  std::vector<int64_t> shape;
  int64_t size_bytes = 0;

  // `type` is not kOther.
  static TensorSpec of(std::string name, ScalarType type, std::vector<int64_t> shape);
  static TensorSpec of(std::string name, const TensorView& view);

  ScalarType type() const;
  // Entries of the first dimension. A scalar is one row.
  int64_t rows() const { return shape.empty() ? 1 : shape[0]; }
  int64_t row_bytes() const { return rows() == 0 ? 0 : size_bytes / rows(); }
  // "fp32 [3, 16]", or "BOOL [3]" for a type that is kOther.
  std::string describe() const;

  bool operator==(const TensorSpec&) const = default;
};

struct SafetensorsHeader {
  std::vector<TensorSpec> tensors;  // In the order of their bytes.
  Metadata metadata;
  int64_t data_offset = 0;  // Where in the file the first tensor starts.
};

// Refuses a file that is not safetensors, or whose tensors do not fill it exactly.
SafetensorsHeader read_safetensors_header(const InputFile& file);

// All that precedes the tensors' bytes, padded to a multiple of 8.
std::string format_safetensors_header(const std::vector<TensorSpec>& tensors,
                                      const Metadata& metadata);

// The size of one element, or 0 if the type is unknown.
int dtype_bits(std::string_view dtype);

}  // namespace shardwright
