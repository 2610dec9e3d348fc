// Which ids a table takes. It follows from the config and the checkpoint's kind of id map, so a
// process that holds no weights can check a batch too.

#pragma once

#include <cstdint>

namespace shardwright {

// The id, and the entry of a remapping, of a row that was pruned away. It adds nothing.
inline constexpr int64_t kPrunedId = -1;

struct IdSpace {
  // As an id_count, which is compared unsigned. It leaves out only -1, which then travels as
  // kPrunedId, and so is unchanged too.
  static constexpr int64_t kAllIds = -1;

  bool ids_are_rows =
      true;  // Otherwise a remapping or an id map, beside the shards, gives the rows.
  int64_t id_count = 0;

  uint64_t last_id() const { return static_cast<uint64_t>(id_count) - 1; }
  bool contains(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(id_count);
  }
  bool is_bad(int64_t id) const { return id != kPrunedId && !contains(id); }
};

}  // namespace shardwright
