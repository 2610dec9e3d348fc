// What a server takes beside its shards. docs/server.md has the measurements.

#pragma once

#include <cstdint>

#include "shardwright/server/runtime/options.h"

namespace shardwright::server {

// Of any server, under overload.
constexpr int64_t process_bytes(int64_t buffer_bytes) {
  return (int64_t{256} << 20) + 2 * buffer_bytes;
}

// More, for LibTorch and a dense.pt2 of this size. 0 stands for none.
constexpr int64_t dense_layer_bytes(int64_t file_bytes) {
  return file_bytes > 0 ? (int64_t{512} << 20) + 4 * file_bytes : 0;
}

// More, on a shard server, for the updates of two versions.
inline constexpr int64_t kUpdateBytes = 2 * kMaxHistoryBytes;

}  // namespace shardwright::server
