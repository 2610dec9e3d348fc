// What both protocols call.

#pragma once

#include "shardwright/server/fleet/shard_endpoint.h"
#include "shardwright/server/metadata_service.h"
#include "shardwright/server/runtime/credentials.h"

namespace shardwright::server {

struct Services {
  const ServerOptions& options;
  const Credentials& credentials;
  BufferBudget& buffers;
  Metrics& metrics;
  InferenceService& inference;
  const MetadataService& metadata;
  const ShardEndpoint& shards;
};

}  // namespace shardwright::server
