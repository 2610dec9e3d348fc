// What other tools, and accidents, do to a checkpoint.

#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace shardwright {

// `offset` counts from the file's first byte, or from the tensor's.
void flip_bit(const std::filesystem::path& file, int64_t offset, int bit = 0);
void flip_bit_of_tensor(const std::filesystem::path& file, const std::string& tensor,
                        int64_t offset);

// Deals the tensors to "<file>-0", "<file>-1", ..., each with all the metadata, and returns the
// path of their index.
std::filesystem::path split_into_files(const std::filesystem::path& file, int parts);

}  // namespace shardwright
