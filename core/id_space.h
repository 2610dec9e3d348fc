// Which ids a table takes. It follows from the config and the checkpoint's kind of id map, so a
// process that holds no weights can check a batch too.

#pragma once

#include <cstdint>

namespace shardwright {

// The id, and the entry of a remapping, of a row that was pruned away. It adds nothing.
inline constexpr int64_t kPrunedId = -1;

enum class IdMapKind {
  kIdentity,  // An id is its row.
  kPruning,   // A remapping, which lies with the shards, gives each id's row.
};

struct IdSpace {
  IdMapKind kind = IdMapKind::kIdentity;
  int64_t id_count = 0;

  bool ids_are_rows() const { return kind == IdMapKind::kIdentity; }
  bool contains(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(id_count);
  }
  bool is_bad(int64_t id) const { return id != kPrunedId && !contains(id); }
};

}  // namespace shardwright
