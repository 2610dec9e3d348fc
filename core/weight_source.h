// Where a checkpoint's tensors come from: a file, a live module or a generator.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardwright/core/tensor_view.h"

namespace shardwright {

struct TensorInfo {
  ScalarType type = ScalarType::kOther;
  std::vector<int64_t> shape;
};

// A file that is held open. Any thread may call.
class OpenFile {
 public:
  virtual ~OpenFile() = default;

  virtual std::string origin() const = 0;  // For messages.
  virtual int descriptor() const = 0;
  virtual int64_t size_bytes() const = 0;  // When it was opened.
  // Throws if it has been truncated or written to since then.
  virtual void require_unchanged() const = 0;
};

// A tensor where it lies. It stays usable when its source is gone.
struct TensorInFile {
  std::shared_ptr<const OpenFile> file;
  int64_t offset = 0;  // Of its first byte.
  // Reads from an offset within the tensor, with the checks of read_rows().
  std::function<void(int64_t, std::span<std::byte>)> read;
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

  // Set if the tensor lies in a file, just as read_rows() gives it. Tables that spill to disk or
  // are mapped need this.
  virtual std::optional<TensorInFile> find_in_file(const std::string& /*name*/) const { return {}; }
};

}  // namespace shardwright
