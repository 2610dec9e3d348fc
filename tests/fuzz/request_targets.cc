#include "shardwright/tests/fuzz/request_targets.h"

#include <gtest/gtest.h>

#include "shardwright/formats/json.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/inference/shard.h"
#include "shardwright/server/model/signature.h"
#include "shardwright/server/protocol/json_codec.h"
#include "shardwright/server/protocol/protobuf_codec.h"
#include "shardwright/tests/support/expect_unsharded.h"
#include "shardwright/tests/support/scratch_folder.h"

// Protobuf's headers mark an array's spare room, but its library, which has no sanitizer, fills
// that without unmarking it. No other container here is marked.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" const char* __asan_default_options() { return "detect_container_overflow=0"; }

namespace shardwright {
namespace {

bool use_request(const server::InferRequest& request) {
  static const Model kModel = complete_model({{{.tables = {{"a", 10, 4}, {"b", 10, 4}}}}});
  static const RandomWeights kWeights(kModel, 0);
  static const ShardedModel kTables =
      shard_quant_model(kModel, kWeights, {.runtime = {.threads = 1}}).model;
  static const server::Signature kSignature(kModel, ScalarType::kFloat32, nullptr);

  server::InferRequest echoed = request;
  echoed.outputs.clear();
  const server::HttpBody body = server::encode_json_response(echoed, {"1", request.inputs});
  EXPECT_NO_THROW(parse_json(body.bytes.substr(0, body.json_bytes.value_or(body.bytes.size())),
                             "the response"));
  EXPECT_FALSE(server::encode_protobuf_response(echoed, {"1", request.inputs}).empty());

  const Batch batch = *kSignature.bind(request).features;
  if (kTables.output_rows(batch).front() > 10'000) return false;
  expect_unsharded(kModel, kWeights, batch, kTables.forward(batch));
  return true;
}

}  // namespace

bool use_http_request(const std::filesystem::path& file) {
  server::HttpBody body{contents_of(file)};
  if (const size_t end = body.bytes.find('\n'); end != std::string::npos) body.json_bytes = end + 1;
  return use_request(server::decode_json_request(body));
}

bool use_grpc_request(const std::filesystem::path& file) {
  return use_request(server::decode_protobuf_request(contents_of(file)));
}

}  // namespace shardwright
