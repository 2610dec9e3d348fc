#include "shardwright/formats/checksum_builder.h"

#include <algorithm>
#include <iterator>

#include <fmt/format.h>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/error.h"
#include "shardwright/core/text.h"
#include "shardwright/formats/json.h"
#include "shardwright/formats/json_writer.h"

namespace shardwright {
namespace {

// Beyond each tensor's first. They take 32 MiB, a third of what a header may have, and cover at
// least 1 TiB with the smallest blocks.
constexpr int64_t kMostBlocks = int64_t{1} << 22;

int64_t choose_block_bytes(const std::vector<TensorSpec>& tensors) {
  for (int64_t bytes = kLeastBlockBytes; bytes <= kMostBlockBytes; bytes *= 2) {
    int64_t blocks = 0;
    for (const TensorSpec& tensor : tensors) {
      blocks = saturating_add(blocks, Blocks(tensor, bytes).count());
    }
    if (blocks <= kMostBlocks + std::ssize(tensors)) return bytes;
  }
  int64_t total_bytes = 0;
  for (const TensorSpec& tensor : tensors) {
    total_bytes = saturating_add(total_bytes, tensor.size_bytes);
  }
  refuse("the checkpoint would take {}; the limit is {} blocks of {}", format_bytes(total_bytes),
         kMostBlocks, format_bytes(kMostBlockBytes));
}

std::string to_digits(std::span<const uint32_t> checksums) {
  std::string digits;
  for (const uint32_t checksum : checksums) {
    fmt::format_to(std::back_inserter(digits), "{:0{}x}", checksum, kChecksumDigits);
  }
  return digits;
}

}  // namespace

ChecksumBuilder::ChecksumBuilder(const std::vector<TensorSpec>& tensors)
    : block_bytes_(choose_block_bytes(tensors)) {
  for (const TensorSpec& tensor : tensors) {
    const Blocks blocks(tensor, block_bytes_);
    tensors_.push_back({tensor.name, blocks, std::vector<uint32_t>(blocks.count())});
  }
}

void ChecksumBuilder::add(size_t tensor, int64_t offset, std::span<const std::byte> bytes) {
  Entry& entry = tensors_[tensor];
  while (!bytes.empty()) {
    const int64_t block = entry.blocks.holding(offset);
    const int64_t block_size = entry.blocks.bytes_of(block);
    const int64_t size =
        std::min(std::ssize(bytes), entry.blocks.offset_of(block) + block_size - offset);
    if (size == block_size) {
      entry.checksums[block] = checksum_of(bytes.first(size));
    } else if (const auto whole = add_piece(tensor, offset, bytes.first(size)); !whole.empty()) {
      entry.checksums[block] = checksum_of(whole);
    }
    bytes = bytes.subspan(size);
    offset += size;
  }
}

std::vector<std::byte> ChecksumBuilder::add_piece(size_t tensor, int64_t offset,
                                                  std::span<const std::byte> piece) {
  const Blocks& blocks = tensors_[tensor].blocks;
  const int64_t block = blocks.holding(offset);
  const std::scoped_lock lock(mutex_);
  const auto place = open_blocks_.try_emplace({tensor, block}).first;
  OpenBlock& open = place->second;
  open.bytes.resize(blocks.bytes_of(block));
  std::ranges::copy(piece, open.bytes.begin() + (offset - blocks.offset_of(block)));
  open.filled_bytes += std::ssize(piece);
  if (open.filled_bytes < std::ssize(open.bytes)) return {};
  return std::move(open_blocks_.extract(place).mapped().bytes);
}

std::string ChecksumBuilder::format(const Metadata& metadata) const {
  JsonWriter json;
  json.begin_object(JsonLayout::kOneLine).field("version", kFormatVersion);
  json.field("block_bytes", block_bytes_);
  json.key("metadata").begin_object();
  for (const auto& [key, value] : metadata) {
    // Other metadata is the user's to change.
    if (!key.starts_with("shardwright.") || key == kChecksumsMetadataKey) continue;
    const uint32_t checksum = checksum_of(std::as_bytes(std::span(value)));
    json.field(key, to_digits({&checksum, 1}));
  }
  json.end().key("tensors").begin_object();
  for (const Entry& tensor : tensors_) json.field(tensor.name, to_digits(tensor.checksums));
  return json.end().end().finish();
}

}  // namespace shardwright
