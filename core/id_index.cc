#include "shardwright/core/id_index.h"

#include <functional>
#include <memory>

#include <fmt/format.h>

#include "shardwright/core/model.h"

namespace shardwright {
namespace {

int64_t most_segments(const IdMapConfig& map) {
  if (map.kind == IdMapKind::kHashed) return map.total_num_buckets;
  return map.kind == IdMapKind::kSorted && map.use_saved_segments ? kMostSortedSegments : 1;
}

int64_t segment_bytes(const IdMapConfig& map) {
  return round_up((most_segments(map) + 1) * int64_t{sizeof(int64_t)}, kCacheLineBytes);
}

// There is always one that is not full, where a search ends.
int64_t count_buckets(const TableConfig& table) {
  return table.id_map->kind == IdMapKind::kModulo ? 0 : table.rows() / IdBucket::kMeanIds + 1;
}

// In doubles, and in TorchRec's order.
int64_t reserved_rows(const TableConfig& table) {
  const IdMapConfig& map = *table.id_map;
  if (map.opt_in_prob == -1) return 0;
  return static_cast<int64_t>(static_cast<double>(table.rows()) * map.percent_reserved_slots / 100 /
                              static_cast<double>(map.total_num_buckets));
}

std::string find_hashed_fault(const TableConfig& table) {
  const IdMapConfig& map = *table.id_map;
  const std::vector<int64_t>& segments = map.output_segments;
  if (map.total_num_buckets < 1 || map.total_num_buckets > table.rows()) {
    return fmt::format("total_num_buckets is {}, but must be from 1 to the table's {} rows",
                       map.total_num_buckets, table.rows());
  }
  if (map.max_probe < 1) return "max_probe must be at least 1";
  if (!(map.percent_reserved_slots >= 0 && map.percent_reserved_slots < 100)) {
    return "percent_reserved_slots must be at least 0 and below 100";
  }
  if (segments.empty()) {
    if (table.rows() % map.total_num_buckets == 0) return {};
    return fmt::format("{} rows do not divide into {} buckets, so output_segments is needed",
                       table.rows(), map.total_num_buckets);
  }
  const auto is_too_short = [&](int64_t first, int64_t end) {
    return end <= first || end - first <= reserved_rows(table);
  };
  if (std::ssize(segments) == map.total_num_buckets + 1 && segments.front() == 0 &&
      segments.back() == table.rows() &&
      std::ranges::adjacent_find(segments, is_too_short) == segments.end()) {
    return {};
  }
  return fmt::format(
      "output_segments must be {} numbers that rise from 0 to {}, each time by more than {}",
      map.total_num_buckets + 1, table.rows(), reserved_rows(table));
}

}  // namespace

IdIndex IdIndex::at(std::byte* memory, const TableConfig& table) {
  std::byte* const segments = memory + sizeof(IdIndexHeader);
  return {reinterpret_cast<IdIndexHeader*>(memory), reinterpret_cast<int64_t*>(segments),
          reinterpret_cast<IdBucket*>(segments + segment_bytes(*table.id_map))};
}

int64_t id_index_bytes(const TableConfig& table) {
  if (!table.id_map) return 0;
  return int64_t{sizeof(IdIndexHeader)} + segment_bytes(*table.id_map) +
         count_buckets(table) * kCacheLineBytes;
}

void start_id_index(const TableConfig& table, const IdIndex& index) {
  const IdMapConfig& map = *table.id_map;
  // Padding travels to other ranks too.
  std::fill_n(reinterpret_cast<std::byte*>(index.header),
              sizeof(IdIndexHeader) + segment_bytes(map), std::byte{});
  IdIndexHeader& header = *index.header;
  header.kind = map.kind;
  header.divides_ids = map.inference_dispatch_div_train_world_size;
  header.drops_misses = map.disable_fallback;
  header.rows = table.rows();
  header.buckets = count_buckets(table);
  header.segments = map.total_num_buckets;
  header.ids_per_segment = ceil_div(map.input_hash_size, map.total_num_buckets);
  header.reserved_rows = reserved_rows(table);
  header.miss_row = map.miss_row.value_or(kPrunedId);
  header.first_free_row = map.first_row;
  for (int64_t s = 0; s <= header.segments; ++s) {
    index.segment_rows[s] =
        map.output_segments.empty() ? header.rows / header.segments * s : map.output_segments[s];
  }
  std::uninitialized_fill_n(index.buckets, header.buckets, IdBucket{});
}

IdSpace raw_id_space(const TableConfig& table) {
  const IdMapConfig& map = *table.id_map;
  if (map.kind != IdMapKind::kHashed || map.input_hash_size == 0) return {false, IdSpace::kAllIds};
  const auto buckets = static_cast<uint64_t>(map.total_num_buckets);
  const uint64_t count = ceil_div(map.input_hash_size, map.total_num_buckets) * buckets;
  return {false, static_cast<int64_t>(std::min(count, uint64_t{1} << 63))};
}

std::string find_id_map_fault(const TableConfig& table) {
  const IdMapConfig& map = *table.id_map;
  if (table.num_embeddings_post_pruning) return "a pruned table cannot have one";
  if (map.kind != IdMapKind::kModulo && table.rows() > kMostIndexedRows) {
    return fmt::format("the table has {} rows; the limit is {}", table.rows(), kMostIndexedRows);
  }
  if (map.input_hash_size < 0) return "input_hash_size cannot be negative";

  IdMapConfig others = map;  // With the kind's own fields set back.
  const IdMapConfig defaults{map.kind};
  if (map.kind == IdMapKind::kHashed) {
    others = {.kind = map.kind,
              .use_saved_segments = map.use_saved_segments,
              .first_row = map.first_row,
              .miss_row = map.miss_row};
  } else if (map.kind == IdMapKind::kSorted) {
    others.input_hash_size = defaults.input_hash_size;
    others.use_saved_segments = defaults.use_saved_segments;
  } else if (map.kind == IdMapKind::kKeys) {
    others.first_row = defaults.first_row;
    others.miss_row = defaults.miss_row;
  }
  if (others != defaults) return fmt::format("it has a field that kind {} does not take", map.kind);

  for (const int64_t row : {map.first_row, map.miss_row.value_or(0)}) {
    if (row >= 0 && row < table.rows()) continue;
    return fmt::format("it names row {}, but the rows are 0 to {}", row, table.rows() - 1);
  }
  return map.kind == IdMapKind::kHashed ? find_hashed_fault(table) : "";
}

}  // namespace shardwright
