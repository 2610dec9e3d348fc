// The server's two decoders. What they accept is given to a model, and encoded again.

#pragma once

#include <filesystem>

namespace shardwright {

// A line break ends the JSON, and binary tensors follow it.
bool use_http_request(const std::filesystem::path& file);
bool use_grpc_request(const std::filesystem::path& file);

}  // namespace shardwright
