#include "shardwright/quant/reference_ids.h"

#include <algorithm>
#include <vector>

#include "shardwright/core/id_index.h"
#include "shardwright/quant/checkpoint_names.h"

namespace shardwright {
namespace {

int64_t hashed_row(const TableConfig& table, std::span<const int64_t> keys, int64_t id) {
  const IdMapConfig& map = *table.id_map;
  const int64_t buckets = map.total_num_buckets;
  const int64_t block = ceil_div(map.input_hash_size, buckets);
  if (block > 0 && (id < 0 || id / block >= buckets)) return kPrunedId;
  const int64_t bucket = block > 0 ? id / block : floor_mod(id, buckets);
  int64_t key = id;
  if (map.inference_dispatch_div_train_world_size) {
    key = block > 0 ? id % block : static_cast<int64_t>((__int128_t{id} - bucket) / buckets);
  }
  const auto first_row_of = [&](int64_t b) {
    return map.output_segments.empty() ? table.rows() / buckets * b : map.output_segments[b];
  };
  const double share = map.opt_in_prob == -1 ? 0 : map.percent_reserved_slots;
  const auto reserved = static_cast<int64_t>(static_cast<double>(table.rows()) * share / 100 /
                                             static_cast<double>(buckets));
  const int64_t first = first_row_of(bucket);
  const int64_t size = first_row_of(bucket + 1) - first - reserved;
  const auto hash_mod = [&](int64_t count) { return static_cast<int64_t>(zch_hash(key) % count); };
  for (int64_t probe = 0; probe < std::min(map.max_probe, size); ++probe) {
    const int64_t row = first + (hash_mod(size) + probe) % size;
    if (keys[row] == key) return row;
  }
  if (map.disable_fallback) return kPrunedId;
  return first + (reserved > 0 ? size + hash_mod(reserved) : hash_mod(size));
}

// The positions of a sorted map that belong to the id's training shard.
std::pair<int64_t, int64_t> sorted_segment(const IdMapConfig& map, std::span<const int64_t> firsts,
                                           int64_t id) {
  const int64_t shards = std::ssize(firsts) - 1;
  const uint64_t block =
      ceil_div(map.input_hash_size > 0 ? map.input_hash_size : INT64_MAX, shards);
  const auto bits = static_cast<uint64_t>(id);
  const uint64_t shard = bits < block * shards ? bits / block : bits % shards;
  return {firsts[shard], firsts[shard + 1]};
}

}  // namespace

std::unordered_map<int64_t, int64_t> reference_rows(const TableReader& reader,
                                                    std::span<const int64_t> ids) {
  const TableConfig& table = *reader.table().config;
  const IdMapConfig& map = *table.id_map;
  std::unordered_map<int64_t, int64_t> rows;
  if (map.kind == IdMapKind::kModulo) {
    for (const int64_t id : ids) rows[id] = floor_mod(id, table.rows());
    return rows;
  }
  const std::vector<int64_t> stored = reader.read_id_map(kMapIds);
  if (map.kind == IdMapKind::kHashed) {
    for (const int64_t id : ids) rows[id] = hashed_row(table, stored, id);
    return rows;
  }

  const bool is_sorted = map.kind == IdMapKind::kSorted;
  std::vector<int64_t> firsts = {0, table.rows()};
  if (is_sorted && map.use_saved_segments) {
    std::erase(firsts = reader.read_id_map(kSortedSegments), -1);
  }
  for (const int64_t id : ids) {
    rows[id] =
        is_sorted ? sorted_segment(map, firsts, id).second - 1 : map.miss_row.value_or(kPrunedId);
  }
  const std::vector<int64_t> mapping =
      is_sorted ? reader.read_id_map(kSortedRows) : std::vector<int64_t>();
  for (int64_t i = std::ssize(stored) - 1; i >= 0; --i) {  // So that an id's first entry counts.
    const auto found = rows.find(stored[i]);
    if (found == rows.end()) continue;
    const auto [first, end] = sorted_segment(map, firsts, stored[i]);
    if (i >= first && i < end) found->second = is_sorted ? mapping[i] : map.first_row + i;
  }
  return rows;
}

}  // namespace shardwright
