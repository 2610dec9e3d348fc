// Safetensors files, read and written a piece at a time, so that no tensor has to fit in memory.

#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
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

class ChecksumBuilder;
class ChecksumVerifier;

// Whether `path` is for SafetensorsFile to open: a regular file that starts as safetensors does,
// even if it is truncated, or an index. Never reads from a pipe.
bool is_safetensors(const std::filesystem::path& path);

// One safetensors file, or all that a "<name>.safetensors.index.json" lists. The constructor reads
// and checks the headers, and nothing else. If a file has checksums, every read is verified. A file
// that is broken, or that changes later, is kInvalidInput. Every method may be called from several
// threads at once.
//
// Of an index's files, the first 64 are held open. The others are opened for each read.
class SafetensorsFile : public WeightSource {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  std::string origin() const override { return origin_; }
  std::vector<std::string> names() const override;
  std::optional<TensorInfo> find(const std::string& name) const override;
  void read_rows(const std::string& name, int64_t begin, int64_t count,
                 std::byte* out) const override;
  // Of the stored checksums. Empty unless every tensor has them.
  std::string content_digest() const override;
  std::optional<TensorInFile> find_in_file(const std::string& name) const override;

  // Without the checksums.
  const Metadata& metadata() const { return metadata_; }
  // In the order of their bytes, as names() is.
  const std::vector<TensorSpec>& tensors() const { return tensors_; }
  // Every file that is read, an index included.
  std::vector<std::filesystem::path> paths() const;

  // These refuse a name that the file lacks.
  const TensorSpec& spec(const std::string& name) const { return tensors_[locate(name).tensor]; }
  // Part of a tensor of any type and rank. `offset` counts from the tensor's first byte.
  void read_bytes(const std::string& name, int64_t offset, std::span<std::byte> out) const;
  // Reads all of a tensor that has checksums, only to verify it.
  void verify(const std::string& name) const;
  // A whole vector or matrix.
  Tensor read_tensor(const std::string& name) const;

 private:
  struct Location {
    size_t tensor;
    size_t file;
    int64_t offset;
  };

  // By the text of the checksums, which files that were cut from one checkpoint all repeat.
  using Parsed = std::unordered_map<std::string, std::shared_ptr<const ChecksumVerifier>>;

  void add_file(const std::filesystem::path& path, Parsed& parsed);
  void add_indexed_files(const std::filesystem::path& index);
  void require_one_version() const;
  // Null if the tensor has no checksums.
  const ChecksumVerifier* verifier_of(const Location& location) const;
  const Location& locate(const std::string& name) const;

  std::string origin_;
  std::filesystem::path index_;  // Empty for a single file.
  Metadata metadata_;
  std::vector<InputFile> files_;
  // By file: the copies that find_in_file() has given out. Never null.
  struct HeldFiles;
  std::shared_ptr<HeldFiles> held_;
  std::vector<std::shared_ptr<const ChecksumVerifier>> verifiers_;  // By file. Null for none.
  std::vector<TensorSpec> tensors_;
  std::unordered_map<std::string, Location> locations_;
};

// Writes a file whose tensors are all declared first, and then filled in any order. The file
// appears at commit(), as for OutputFile. Wider types come first in it, so that each is aligned.
class SafetensorsWriter {
 public:
  enum class Checksums { kNone, kStored };

  SafetensorsWriter(const std::filesystem::path& path, std::vector<TensorSpec> tensors,
                    const Metadata& metadata = {}, Checksums checksums = Checksums::kNone);
  SafetensorsWriter(const SafetensorsWriter&) = delete;
  SafetensorsWriter& operator=(const SafetensorsWriter&) = delete;
  ~SafetensorsWriter();

  // Writes each byte of a tensor once, through one of these. `offset` counts from the tensor's
  // first byte. Only write_at() may be called from several threads at once.
  void write_at(const std::string& name, int64_t offset, std::span<const std::byte> bytes);
  // The tensor's next bytes, or its next rows from host memory with any strides.
  void append(const std::string& name, std::span<const std::byte> bytes);
  void append(const std::string& name, const TensorView& rows);
  // All of it, from the tensor `name` in `source`. It has that name here too, or else `new_name`.
  void copy_from(const SafetensorsFile& source, const std::string& name,
                 const std::optional<std::string>& new_name = {});

  // Throws if a tensor is incomplete.
  void commit();

 private:
  struct Slot {
    size_t tensor = 0;
    int64_t offset = 0;
    int64_t size_bytes = 0;
    std::atomic<int64_t> written_bytes = 0;
  };

  Slot& slot_of(const std::string& name);
  std::string format_header();

  OutputFile file_;
  std::vector<TensorSpec> tensors_;
  Metadata metadata_;
  std::unique_ptr<ChecksumBuilder> checksums_;  // Null for none.
  std::unordered_map<std::string, Slot> slots_;
};

}  // namespace shardwright
