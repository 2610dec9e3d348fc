// Kubernetes objects for a fleet, as YAML.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardwright::cli {

struct Fleet {
  struct Rank {
    int number = 0;
    int64_t bytes = 0;  // Of its shards and buffers, during a roll-out if it has room for one.
  };

  std::string name;
  std::string image;
  std::string volume_claim;
  std::string path;  // Of the model, within the volume.
  std::string plan;  // As JSON.
  std::vector<std::string> model_flags;

  std::vector<Rank> ranks;  // Those that hold shards.
  bool has_gpus = false;
  int64_t dense_bytes = 0;
  int64_t buffer_bytes = 0;
  int replicas = 2;
  int front_ends = 2;  // 0: there is one rank, whose replicas clients call.
  int cpus = 2;
  // If set, a front end and a shard server together request `cpus`, of which this is the first's.
  std::optional<double> front_end_share;

  std::optional<std::string> token_secret;
  std::optional<std::string> tls_secret;
};

// Throws for a name that Kubernetes would refuse.
std::string format_manifests(const Fleet& fleet);

}  // namespace shardwright::cli
