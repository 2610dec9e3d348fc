// What InputFile and OutputFile share: an owned descriptor, and the meaning of errno.

#pragma once

#include <filesystem>
#include <string_view>

#include "shardwright/core/file_descriptor.h"

namespace shardwright {

// Throws "cannot <verb> '<path>': <what errno says>". A fault of the path, such as a missing folder
// or permission, is kInvalidInput. A fault of the machine, such as a full disk, is kUnavailable.
[[noreturn]] void fail_with_errno(std::string_view verb, const std::filesystem::path& path);

}  // namespace shardwright
