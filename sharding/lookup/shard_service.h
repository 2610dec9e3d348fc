// Looks requests up in one rank's shards. It knows no transport.

#pragma once

#include <chrono>
#include <cstddef>
#include <span>

#include "shardwright/sharding/lookup/message.h"
#include "shardwright/sharding/types/version_id.h"

namespace shardwright {

// The two blocks lie on the service's device. `arrays` is aligned to 8 bytes.
struct ShardRequest {
  int sender = 0;
  bool is_from_this_process = false;  // Then its offsets are not checked.
  VersionId version;
  std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max();
  std::span<const ShardLookup> lookups;
  std::span<const std::byte> arrays;
  std::span<std::byte> response;
};

// Any number of threads may call, while the weights do not change.
class ShardService {
 public:
  virtual ~ShardService() = default;

  // Throws, before it writes anything, if a request is malformed, late, or for another version. On
  // a GPU it returns once the work is queued on the rank's stream.
  void serve(std::span<const ShardRequest> requests) const;

 protected:
  // A lookup that names a shard of this rank, and lies inside its request's blocks.
  struct Job : ShardLookup {
    const ShardRequest* request = nullptr;
    ShardRouting routing;
    const std::byte* arrays = nullptr;
    std::byte* response = nullptr;
    bool counts_misses = false;

    bool has_unchecked_offsets() const {
      return !request->is_from_this_process && !routing.is_sequence();
    }
    const int64_t* offsets() const { return reinterpret_cast<const int64_t*>(arrays); }
    TensorView id_vector() const;
    TensorView weight_vector() const;
    MutableTensorView response_matrix() const;
  };

  // Its arguments must outlive it. `version` is the name that the weights have at any moment.
  ShardService(const ShardMap& map, int rank, const VersionId& version)
      : map_(map), rank_(rank), version_(version) {}

 private:
  virtual void check_offsets(std::span<const Job> jobs) const = 0;
  virtual void look_up(std::span<const Job> jobs) const = 0;

  bool is_held(const ShardKey& key) const;
  void add_jobs(const ShardRequest& request, std::vector<Job>& jobs) const;

  const ShardMap& map_;
  const int rank_;
  const VersionId& version_;
};

}  // namespace shardwright
