// Where a checkpoint's tensors come from: a file, a live module or a generator.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardwright/core/tensor_view.h"

namespace shardwright {

struct TensorInfo {
  ScalarType type = ScalarType::kOther;
  std::vector<int64_t> shape;
};

// Named tensors that are read a few rows at a time, so that nobody has to hold a whole one. Names
// are those of TorchRec's state_dict. Every method may be called from several threads at once.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  // For messages: a file's path, say.
  virtual std::string origin() const = 0;

  virtual std::vector<std::string> names() const = 0;

  virtual std::optional<TensorInfo> find(const std::string& name) const = 0;

  // Copies `count` entries of the first dimension, from `begin`, to contiguous host memory. The
  // tensor must exist, have them, and be of a type other than kOther. Throws if reading fails.
  virtual void read_rows(const std::string& name, int64_t begin, int64_t count,
                         std::byte* out) const = 0;

  // Something that changes whenever a table does, if that is known without reading the tables.
  virtual std::string content_digest() const { return {}; }

  // The whole tensor, if it already lies in the host's memory or a GPU's. A float table is then
  // quantized from there, with no copy.
  virtual std::optional<TensorView> view_in_memory(const std::string& /*name*/) const { return {}; }
};

}  // namespace shardwright
