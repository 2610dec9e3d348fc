// How a table turns raw 64-bit ids into rows. docs/raw_ids.md has the rules. Field names are those
// of TorchRec's modules.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "shardwright/core/enum_names.h"

namespace shardwright {

enum class IdMapKind {
  kModulo,  // The id modulo the rows, never negative.
  kSorted,  // MCHManagedCollisionModule.
  kHashed,  // HashZchManagedCollisionModule.
  kKeys,    // A stored list of ids, one for each row.
};
constexpr auto enum_names(IdMapKind) { return std::array{"modulo", "sorted", "hashed", "keys"}; }

// A field that is not of its kind keeps its default.
struct IdMapConfig {
  IdMapKind kind = IdMapKind::kModulo;

  // Sorted and hashed. 0 is the module's default: 2^63 - 1 if sorted, and no limit if hashed.
  int64_t input_hash_size = 0;

  // Sorted. If so, a miss gets the last row of its training shard, and otherwise the table's last.
  bool use_saved_segments = true;

  // Hashed.
  int64_t total_num_buckets = 1;
  std::vector<int64_t> output_segments;  // Each bucket's first row, then the rows. Empty: equal.
  int64_t max_probe = 128;
  bool inference_dispatch_div_train_world_size = false;
  int64_t opt_in_prob = -1;
  double percent_reserved_slots = 0;
  bool disable_fallback = false;

  // Keys.
  int64_t first_row = 0;            // That of the list's first id.
  std::optional<int64_t> miss_row;  // Unset: a miss adds nothing.

  bool operator==(const IdMapConfig&) const = default;
};

}  // namespace shardwright
