// Safetensors files, read and written a piece at a time, so that no tensor has to fit in memory.

#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "shardwright/core/tensor_view.h"
#include "shardwright/core/weight_source.h"
#include "shardwright/formats/input_file.h"
#include "shardwright/formats/output_file.h"
#include "shardwright/formats/safetensors_header.h"

namespace shardwright {

// Where quantize_checkpoint() stores a digest of the tables that it wrote.
inline constexpr const char* kDigestMetadataKey = "shardwright.digest";

// Whether `path` is for SafetensorsFile to open: a regular file that starts as safetensors does,
// even if it is truncated, or an index. Never reads from a pipe.
bool is_safetensors(const std::filesystem::path& path);

// One safetensors file, or all that a "<name>.safetensors.index.json" lists. The constructor reads
// and checks the headers, and nothing else. A file that is broken, or that changes later, is
// kInvalidInput. Every method may be called from several threads at once.
class SafetensorsFile : public WeightSource {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  std::string origin() const override { return origin_; }
  std::vector<std::string> names() const override;
  std::optional<TensorInfo> find(const std::string& name) const override;
  void read_rows(const std::string& name, int64_t begin, int64_t count,
                 std::byte* out) const override;
  std::string content_digest() const override;

  const Metadata& metadata() const { return metadata_; }
  // In the order of their bytes, as names() is.
  const std::vector<TensorSpec>& tensors() const { return tensors_; }
  // The files that hold the tensors.
  std::vector<std::filesystem::path> paths() const;

  // These refuse a name that the file lacks.
  const TensorSpec& spec(const std::string& name) const { return tensors_[locate(name).tensor]; }
  // Part of a tensor of any type and rank. `offset` counts from the tensor's first byte.
  void read_bytes(const std::string& name, int64_t offset, std::span<std::byte> out) const;
  // A whole vector or matrix.
  Tensor read_tensor(const std::string& name) const;

 private:
  struct Location {
    size_t tensor;
    size_t file;
    int64_t offset;
  };

  void add_file(const std::filesystem::path& path);
  void add_indexed_files(const std::filesystem::path& index);
  const Location& locate(const std::string& name) const;

  std::string origin_;
  Metadata metadata_;
  std::vector<InputFile> files_;
  std::vector<TensorSpec> tensors_;
  std::unordered_map<std::string, Location> locations_;
};

// Writes a file whose tensors are all declared first, and then filled in any order. The file
// appears at commit(), as for OutputFile. Wider types come first in it, so that each is aligned.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& path, std::vector<TensorSpec> tensors,
                    const Metadata& metadata = {});

  // Writes each byte of a tensor once, through one of these. `offset` counts from the tensor's
  // first byte. Only write_at() may be called from several threads at once.
  void write_at(const std::string& name, int64_t offset, std::span<const std::byte> bytes);
  // The tensor's next bytes, or its next rows from host memory with any strides.
  void append(const std::string& name, std::span<const std::byte> bytes);
  void append(const std::string& name, const TensorView& rows);
  // All of it, from the tensor of that name in `source`.
  void copy_from(const SafetensorsFile& source, const std::string& name);

  // For a value that is only known at the end. It must take as many bytes as the one it replaces.
  void replace_metadata(const std::string& key, std::string value);

  // Throws if a tensor is incomplete.
  void commit();

 private:
  struct Slot {
    int64_t offset = 0;
    int64_t size_bytes = 0;
    std::atomic<int64_t> written_bytes = 0;
  };

  Slot& slot_of(const std::string& name);

  OutputFile file_;
  std::vector<TensorSpec> tensors_;
  Metadata metadata_;
  size_t header_bytes_ = 0;
  std::unordered_map<std::string, Slot> slots_;
};

}  // namespace shardwright
