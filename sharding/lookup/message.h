// What a caller sends to one rank, on any device. It is complete in itself, so the rank need not
// know which outputs the caller has selected.
//
//   request    each lookup's arrays (core/routing.h), one after the other
//   response   each lookup's rows. All but the first start at an address that is a multiple of 16

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "shardwright/core/error.h"
#include "shardwright/core/shard_map.h"

namespace shardwright {

inline constexpr int64_t kResponseAlignment = 16;

// Look so many bags, with so many ids in all, up in that shard set. The pooling, the weighting and
// the arrays' places follow from this, so no rank has to trust another about them.
struct ShardLookup {
  ShardKey key;
  int64_t bags = 0;
  int64_t ids = 0;
};
static_assert(std::has_unique_object_representations_v<ShardLookup> &&
              sizeof(ShardLookup) == kShardLookupBytes);

// The two blocks lie on the caller's device.
struct RankMessage {
  int rank = 0;
  std::span<const ShardLookup> lookups;
  std::span<std::byte> request;  // Starts with ShardClient::label_bytes() of room for each lookup.
  std::span<std::byte> response;
};

// A response may begin in the middle of the caller's rows. A rank that writes it to memory of its
// own must start this far past a multiple of 16, to get the same padding.
inline int32_t skew_of(std::span<const std::byte> response) {
  return static_cast<int32_t>(reinterpret_cast<uintptr_t>(response.data()) % kResponseAlignment);
}

// Ranks run the same code on the same plan. So a message that fails a check was damaged on its way,
// or comes from a faulty rank.
inline void require_well_formed(bool condition, int sender) {
  if (!condition) fail(ErrorKind::kInternal, "the message from rank {} is malformed", sender);
}

}  // namespace shardwright
