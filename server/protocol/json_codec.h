// Inference over HTTP: JSON, which binary tensors may follow.

#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shardwright/server/protocol/request.h"

namespace shardwright::server {

// A body with this much spare capacity is decoded without being copied.
inline constexpr int64_t kJsonPaddingBytes = 64;

struct HttpBody {
  std::string bytes;
  std::optional<int64_t> json_bytes;  // Inference-Header-Content-Length. Unset: it is all JSON.
};

// It leaves the model and the version empty.
InferRequest decode_json_request(HttpBody body);

HttpBody encode_json_response(const InferRequest& request, const InferResponse& response);

// The most memory that each of the two takes, with the body.
int64_t json_decoding_bytes(const HttpBody& body);
int64_t json_encoding_bytes(const InferRequest& request, const InferResponse& response);

}  // namespace shardwright::server
