// Computes a file's checksums from the pieces in which it is written.

#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardwright/formats/checksum.h"

namespace shardwright {

class ChecksumBuilder {
 public:
  // Blocks grow from kLeastBlockBytes until the checksums fit well within a header.
  explicit ChecksumBuilder(const std::vector<TensorSpec>& tensors);

  int64_t block_bytes() const { return block_bytes_; }

  // Takes each byte once, in any order and from any thread. `tensor` is an index into `tensors`.
  // A block that comes in pieces is kept in memory until it is whole.
  void add(size_t tensor, int64_t offset, std::span<const std::byte> bytes);

  // The value of kChecksumsMetadataKey, which also covers our own entries of `metadata`. Its length
  // does not depend on what has been added.
  std::string format(const Metadata& metadata) const;

 private:
  struct Entry {
    std::string name;
    Blocks blocks;
    std::vector<uint32_t> checksums;
  };
  struct OpenBlock {
    std::vector<std::byte> bytes;
    int64_t filled_bytes = 0;
  };

  // The whole block if this was its last piece, and otherwise nothing.
  std::vector<std::byte> add_piece(size_t tensor, int64_t offset, std::span<const std::byte> piece);

  int64_t block_bytes_;
  std::vector<Entry> tensors_;
  std::mutex mutex_;
  std::map<std::pair<size_t, int64_t>, OpenBlock> open_blocks_;  // By tensor and block.
};

}  // namespace shardwright
