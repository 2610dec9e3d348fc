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
#include <vector>

#include "shardwright/formats/checksum.h"

namespace shardwright {

// A mismatch is kInvalidInput. Every method may be called from several threads at once.
class ChecksumVerifier {
 public:
  // Reads a tensor's bytes, unchecked, from an offset within it.
  using Reader = std::function<void(int64_t, std::span<std::byte>)>;

  // `text` is the value of kChecksumsMetadataKey in `file`. Verifies the other `metadata`.
  ChecksumVerifier(const std::string& text, const Metadata& metadata,
                   const std::filesystem::path& file);

  bool covers(const std::string& tensor) const { return tensors_.contains(tensor); }

  // These need a tensor that is covered.
  std::span<const uint32_t> checksums_of(const std::string& tensor) const;
  // Whole blocks are verified in `out`, straight after each is read. For part of a block, all of it
  // is read and verified, but only the first time.
  void read(const TensorSpec& tensor, const Reader& reader, int64_t offset,
            std::span<std::byte> out) const;

 private:
  struct Entry {
    std::vector<uint32_t> checksums;
    mutable std::vector<std::atomic<bool>> verified;
  };

  void read_block(const TensorSpec& tensor, const Reader& reader, int64_t block,
                  std::span<std::byte> out) const;
  [[noreturn]] void refuse_as_damaged(const std::string& fault) const;

  std::string file_name_;
  int64_t block_bytes_;
  std::unordered_map<std::string, Entry> tensors_;
  // By block number, so that threads that want parts of one block do not all verify it.
  mutable std::array<std::mutex, 64> mutexes_;
};

}  // namespace shardwright
