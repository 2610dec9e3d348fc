// Inference over gRPC, and the protocol's other messages.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "shardwright/server/protocol/request.h"

namespace google::protobuf {
class Message;
}

namespace shardwright::server {

// Parsing makes an object of each field, however few bytes it had. A packed array is one field.
inline constexpr int64_t kMaxProtobufFields = 16 * kMaxTensors;

// Counts the fields before it takes memory for them.
void parse_message(std::string_view bytes, google::protobuf::Message& message);

InferRequest decode_protobuf_request(std::string_view bytes);
std::string encode_protobuf_response(const InferRequest& request, const InferResponse& response);

// The most memory that each of the two takes, with the message's bytes.
int64_t protobuf_decoding_bytes(std::string_view bytes);
int64_t protobuf_encoding_bytes(const InferResponse& response);

// As the HTTP routes give it. Protobuf's own JSON would put 64-bit numbers in quotes.
std::string format_message(const google::protobuf::Message& message);

}  // namespace shardwright::server
