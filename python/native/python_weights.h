// Tensors that Python hands over a few rows at a time, wherever it keeps them: in a module on any
// device, or in the files of a PyTorch checkpoint.

#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <string>
#include <vector>

#include "shardwright/core/weight_source.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/python/native/arrays.h"

namespace shardwright::python {

// nanobind would take a SafetensorsFile for copyable.
struct BoundFile : SafetensorsFile {
  explicit BoundFile(const std::filesystem::path& path) : SafetensorsFile(path) {}
  BoundFile(const BoundFile&) = delete;
  BoundFile& operator=(const BoundFile&) = delete;
};

// Wraps a _native.Weights, which must outlive it. Make it with the GIL. Its methods take the GIL
// when they need it, so call them without. An exception that Python raises passes through them.
class PythonWeights final : public WeightSource {
 public:
  explicit PythonWeights(nanobind::handle weights);

  std::string origin() const override { return origin_; }
  std::vector<std::string> names() const override;
  std::optional<TensorInfo> find(const std::string& name) const override;
  void read_rows(const std::string& name, int64_t begin, int64_t count,
                 std::byte* out) const override;
  std::optional<TensorView> view_in_memory(const std::string& name) const override;
  std::optional<TensorInFile> find_in_file(const std::string& name) const override;

  // In the order of their names.
  std::vector<TensorSpec> tensors() const;

  // Writes all of a tensor of any type and rank, in bounded pieces.
  void copy_to(const TensorSpec& tensor, SafetensorsWriter& writer) const;

 private:
  nanobind::handle weights_;
  std::string origin_;
  std::map<std::string, TensorSpec> tensors_;
  // As Python counts them, which differs from a shape whose elements are smaller than a byte.
  std::map<std::string, int64_t> rows_;
  std::map<std::string, Array> host_floats_;
};

}  // namespace shardwright::python
