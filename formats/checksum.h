// What the checksums of a checkpoint cover, and how one is computed. Files store them, so neither
// can change. docs/formats.md describes both for other readers and writers.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "shardwright/formats/safetensors_header.h"

namespace shardwright {

inline constexpr const char* kChecksumsMetadataKey = "shardwright.checksums";

// A checksum is stored as this many hexadecimal digits.
inline constexpr int kChecksumDigits = 8;

// The bounds of a file's `block_bytes`. The least is the size of the loader's chunks
// (quant/table_chunks.cc), so that it reads whole blocks, and each of them once.
inline constexpr int64_t kLeastBlockBytes = int64_t{512} << 10;
inline constexpr int64_t kMostBlockBytes = int64_t{1} << 30;

// The low 32 bits of XXH3-64. It catches accidents, not forgery.
uint32_t checksum_of(std::span<const std::byte> bytes);

// A tensor cut into blocks, which have a checksum each. A block is the most rows that fit in
// `block_bytes` and are a power of two: 4,096 rows of 80 bytes for 512 KiB. Wider rows are cut
// every `block_bytes`. The last block may be shorter.
class Blocks {
 public:
  Blocks(const TensorSpec& tensor, int64_t block_bytes);

  int64_t count() const;
  int64_t holding(int64_t offset) const { return offset / step_bytes_; }
  int64_t offset_of(int64_t block) const { return block * step_bytes_; }
  int64_t bytes_of(int64_t block) const;

 private:
  int64_t tensor_bytes_;
  int64_t step_bytes_;
};

}  // namespace shardwright
