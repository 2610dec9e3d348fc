#include "shardwright/formats/checksum_verifier.h"

#include <algorithm>
#include <charconv>

#include <fmt/format.h>

#include "shardwright/core/error.h"
#include "shardwright/core/text.h"
#include "shardwright/formats/json.h"

namespace shardwright {
namespace {

std::vector<uint32_t> parse_checksums(const JsonValue& json) {
  const std::string digits = json.as_string();
  std::vector<uint32_t> checksums(digits.size() / kChecksumDigits);
  const char* next = digits.data();
  for (uint32_t& checksum : checksums) {
    const char* end = next + kChecksumDigits;
    if (std::from_chars(next, end, checksum, 16).ptr != end) break;
    next = end;
  }
  if (next != digits.data() + digits.size()) {
    json.reject_as_not(fmt::format("{} hexadecimal digits for each block", kChecksumDigits));
  }
  return checksums;
}

[[noreturn]] void refuse_as_damaged(const std::filesystem::path& file, const std::string& fault) {
  refuse(
      "{} is damaged: {}; copy or write the file again, or if it was edited on purpose, save it "
      "without the metadata '{}'",
      in_quotes(file.native()), fault, kChecksumsMetadataKey);
}

}  // namespace

ChecksumVerifier::ChecksumVerifier(const std::string& text, const std::filesystem::path& file) {
  const JsonValue json =
      parse_json(text, fmt::format("{}: metadata '{}'", file.native(), kChecksumsMetadataKey));
  json.check_version();
  json.check_keys({"version", "block_bytes", "metadata", "tensors"});
  block_bytes_ = json.at("block_bytes").as_int64(kLeastBlockBytes, kMostBlockBytes);
  for (const JsonValue& tensor : json.at("tensors").members()) {
    Entry& entry = tensors_[names_.emplace_back(tensor.key())];
    entry.checksums = parse_checksums(tensor);
    entry.verified = std::vector<std::atomic<bool>>(entry.checksums.size());
  }
  for (const JsonValue& stored : json.at("metadata").members()) {
    metadata_.emplace_back(stored.key(), parse_checksums(stored));
  }
}

void ChecksumVerifier::verify_metadata(const Metadata& metadata,
                                       const std::filesystem::path& file) const {
  for (const auto& [key, checksums] : metadata_) {
    const auto entry = metadata.find(key);
    if (entry == metadata.end()) continue;
    if (checksums == std::vector{checksum_of(std::as_bytes(std::span(entry->second)))}) continue;
    refuse_as_damaged(file, fmt::format("metadata {} fails its checksum", in_quotes(key)));
  }
}

std::span<const uint32_t> ChecksumVerifier::checksums_of(const std::string& tensor) const {
  return tensors_.at(tensor).checksums;
}

void ChecksumVerifier::read(const Stored& stored, int64_t offset, std::span<std::byte> out) const {
  const TensorSpec& tensor = stored.tensor;
  const Entry& entry = tensors_.at(tensor.name);
  const Blocks blocks(tensor, block_bytes_);
  if (blocks.count() != std::ssize(entry.checksums)) {
    refuse_as_damaged(stored.file,
                      fmt::format("tensor {} is {}, which needs {}, but it has {}",
                                  in_quotes(tensor.name), tensor.describe(),
                                  counted(blocks.count(), "checksum"), entry.checksums.size()));
  }
  while (!out.empty()) {
    const int64_t block = blocks.holding(offset);
    const int64_t skipped = offset - blocks.offset_of(block);
    const std::span part = out.first(std::min(std::ssize(out), blocks.bytes_of(block) - skipped));
    if (std::ssize(part) == blocks.bytes_of(block)) {
      read_block(stored, block, part);
    } else if (std::unique_lock<std::mutex> lock(mutexes_[block % mutexes_.size()]);
               !entry.verified[block]) {
      std::vector<std::byte> whole(blocks.bytes_of(block));
      read_block(stored, block, whole);
      std::copy_n(whole.begin() + skipped, part.size(), part.begin());
    } else {
      lock.unlock();
      stored.read(offset, part);
    }
    out = out.subspan(part.size());
    offset += std::ssize(part);
  }
}

void ChecksumVerifier::read_block(const Stored& stored, int64_t block,
                                  std::span<std::byte> out) const {
  const TensorSpec& tensor = stored.tensor;
  const Entry& entry = tensors_.at(tensor.name);
  const int64_t offset = Blocks(tensor, block_bytes_).offset_of(block);
  stored.read(offset, out);
  if (checksum_of(out) != entry.checksums[block]) {
    const int64_t row_bytes = std::max<int64_t>(tensor.row_bytes(), 1);
    refuse_as_damaged(stored.file, fmt::format("tensor {} fails its checksum in rows {} to {}",
                                               in_quotes(tensor.name), offset / row_bytes,
                                               (offset + std::ssize(out) - 1) / row_bytes));
  }
  entry.verified[block] = true;
}

}  // namespace shardwright
