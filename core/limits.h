// Sizes past which input is refused at once. docs/formats.md lists them for users.

#pragma once

#include <cstdint>

namespace shardwright {

inline constexpr int64_t kMaxTables = 1'000'000;
inline constexpr int kMaxWorldSize = 65'536;
// A line of a plan can ask for a replica on every rank, so a small file could ask for terabytes.
inline constexpr int64_t kMaxShards = int64_t{1} << 24;
inline constexpr int kMaxReplicas = 10'000;  // Of a server.
inline constexpr int kMaxCores = 4096;
inline constexpr int64_t kMaxEmbeddingDim = 65'536;
inline constexpr int64_t kMaxTableBytes = int64_t{1} << 60;
inline constexpr int64_t kMaxBatchSize = (int64_t{1} << 31) - 1;
inline constexpr int64_t kMaxRowAlignment = 4096;
inline constexpr int64_t kMaxJsonBytes = int64_t{256} << 20;
inline constexpr int kMaxJsonDepth = 64;
inline constexpr int64_t kMaxSafetensorsHeaderBytes = 100'000'000;
inline constexpr double kMaxZipfExponent = 4;

}  // namespace shardwright
