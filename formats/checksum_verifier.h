// Checks what is read from a file against the checksums in its metadata.

#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "shardwright/core/fork.h"
#include "shardwright/formats/checksum.h"

namespace shardwright {

// A mismatch is kInvalidInput. Every method may be called from several threads at once.
class ChecksumVerifier {
 public:
  struct Stored {
    const TensorSpec& tensor;
    const std::filesystem::path& file;
    // Reads its bytes, unchecked, from an offset within it.
    std::function<void(int64_t, std::span<std::byte>)> read;
  };

  // `text` is the value of kChecksumsMetadataKey in `file`, and in any other that this serves.
  ChecksumVerifier(const std::string& text, const std::filesystem::path& file);

  void verify_metadata(const Metadata& metadata, const std::filesystem::path& file) const;

  const std::vector<std::string>& tensors() const { return names_; }
  bool covers(const std::string& tensor) const { return tensors_.contains(tensor); }

  // These need a tensor that is covered.
  std::span<const uint32_t> checksums_of(const std::string& tensor) const;
  // Whole blocks are verified in `out`, straight after each is read. For part of a block, all of it
  // is read and verified, but only the first time.
  void read(const Stored& stored, int64_t offset, std::span<std::byte> out) const;

 private:
  struct Entry {
    std::vector<uint32_t> checksums;
    mutable std::vector<std::atomic<bool>> verified;
  };

  void read_block(const Stored& stored, int64_t block, std::span<std::byte> out) const;

  int64_t block_bytes_;
  std::vector<std::string> names_;
  std::unordered_map<std::string, Entry> tensors_;
  std::vector<std::pair<std::string, std::vector<uint32_t>>> metadata_;
  // By block number, so that threads that want parts of one block do not all verify it.
  mutable std::array<ForkSafeMutex, 64> mutexes_;
};

}  // namespace shardwright
