#include "shardwright/quant/id_index_builder.h"

#include <algorithm>
#include <optional>
#include <span>
#include <utility>

#include "shardwright/core/error.h"
#include "shardwright/core/interrupt.h"
#include "shardwright/quant/checkpoint_names.h"

namespace shardwright {
namespace {

constexpr int64_t kChunk = TableReader::kRemappingChunk;
constexpr int64_t kEmptySorted = INT64_MAX;
constexpr int64_t kEmptyHashed = -1;

int64_t segment_of_row(const IdIndex& index, int64_t row) {
  const std::span firsts(index.segment_rows, index.header->segments);
  return std::ranges::upper_bound(firsts, row) - firsts.begin() - 1;
}

class Builder {
 public:
  Builder(const TableReader& reader, const IdIndex& index)
      : reader_(reader), map_(*reader.table().config->id_map), index_(index) {}

  void add_sorted() const {
    if (map_.use_saved_segments) read_segments();
    std::vector<bool> is_taken(index_.header->rows);
    std::vector<int64_t> rows;
    for_each_id([&](int64_t position, int64_t id) {
      if (position % kChunk == 0) rows = read_chunk(kSortedRows, position);
      const int64_t row = rows[position % kChunk];
      if (row < 0 || row >= index_.header->rows || is_taken[row]) {
        refuse("{}: its id map sends id {} to row {}, but must name each of the rows 0 to {} once",
               reader_.table().label(), id, row, index_.header->rows - 1);
      }
      is_taken[row] = true;
      if (index_.segment_of(id) == segment_of_row(index_, position)) {
        if (slot_of(id) == nullptr) insert(id, row);
      } else if (id != kEmptySorted) {
        refuse(
            "{}: its id map has id {} in the rows of another training shard than that id's; state "
            "the input_hash_size that it was trained with or, if an unsharded module has loaded it "
            "since, set use_saved_segments to false",
            reader_.table().label(), id);
      }
    });
  }

  // Each row goes to the id whose probe meets it first. An empty row holds the key -1.
  void add_hashed() const {
    const std::vector<int64_t> saved = reader_.read_id_map(kHashedBuckets);
    if (!saved.empty() && saved.front() != map_.total_num_buckets) {
      refuse("{}: its id map was saved with {} buckets, but the config has total_num_buckets {}",
             reader_.table().label(), saved.front(), map_.total_num_buckets);
    }
    for_each_id([&](int64_t row, int64_t key) {
      const int64_t segment = segment_of_row(index_, row);
      const std::optional<int64_t> id = id_of(key, segment);
      int64_t lost_row = row;
      if (const int64_t probes = probes_before(key, segment, row); id && probes < map_.max_probe) {
        int32_t* const earlier = slot_of(*id);
        if (earlier == nullptr) return insert(*id, row);
        if (probes < probes_before(key, segment, *earlier)) {
          lost_row = std::exchange(*earlier, static_cast<int32_t>(row));
        }
      }
      // By its row, since many may have one key.
      if (key != kEmptyHashed) insert(key, IdBucket::hidden(static_cast<int32_t>(lost_row)), row);
    });
  }

  void add_keys() const {
    for_each_id([&](int64_t position, int64_t id) {
      if (const int32_t* earlier = slot_of(id)) {
        refuse("{}: its id map lists id {} twice, for rows {} and {}", reader_.table().label(), id,
               *earlier, map_.first_row + position);
      }
      insert(id, index_.header->first_free_row++);
    });
  }

 private:
  std::vector<int64_t> read_chunk(size_t tensor, int64_t begin) const {
    return reader_.read_id_map(tensor, begin, kChunk);
  }

  template <typename Visit>
  void for_each_id(const Visit& visit) const {
    constexpr int64_t kAhead = 16;
    for (int64_t begin = 0; begin < reader_.id_map_size(); begin += kChunk) {
      check_interrupt();
      const std::vector<int64_t> ids = read_chunk(kMapIds, begin);
      for (int64_t i = 0; i < std::ssize(ids); ++i) {
        if (i + kAhead < std::ssize(ids)) {
          __builtin_prefetch(index_.buckets + index_.first_bucket_of(ids[i + kAhead]));
        }
        visit(begin + i, ids[i]);
      }
    }
  }

  void read_segments() const {
    std::vector<int64_t> firsts = reader_.read_id_map(kSortedSegments);
    std::erase(firsts, -1);
    if (firsts.size() < 2 || firsts.front() != 0 || firsts.back() != index_.header->rows ||
        std::ranges::adjacent_find(firsts, std::greater_equal()) != firsts.end()) {
      refuse("{}: the _output_segments_tensor of its id map must rise from 0 to {}",
             reader_.table().label(), index_.header->rows);
    }
    std::ranges::copy(firsts, index_.segment_rows);
    index_.header->segments = std::ssize(firsts) - 1;
    const int64_t ids = map_.input_hash_size == 0 ? INT64_MAX : map_.input_hash_size;
    index_.header->ids_per_segment = ceil_div(ids, index_.header->segments);
  }

  // The id that a hashed map would store as this key in this segment, if there is one.
  std::optional<int64_t> id_of(int64_t key, int64_t segment) const {
    const IdIndexHeader& header = *index_.header;
    auto bits = static_cast<uint64_t>(key);
    if (header.divides_ids) {
      bits = header.ids_per_segment == 0 ? bits * header.segments + segment
                                         : bits + header.ids_per_segment * segment;
    }
    const auto id = static_cast<int64_t>(bits);
    const bool fits =
        index_.takes(id) && index_.segment_of(id) == segment && index_.key_of(id) == key;
    return fits ? std::optional(id) : std::nullopt;
  }

  // No probe reaches a reserved row.
  int64_t probes_before(int64_t key, int64_t segment, int64_t row) const {
    const int64_t first = index_.segment_rows[segment];
    const int64_t size = index_.segment_rows[segment + 1] - first - index_.header->reserved_rows;
    if (row - first >= size) return kUnlimited;
    const auto start = static_cast<int64_t>(zch_hash(key) % static_cast<uint64_t>(size));
    return row - first - start + (row - first < start ? size : 0);
  }

  int32_t* slot_of(int64_t id) const {
    for (int64_t i = index_.first_bucket_of(id);; i = index_.bucket_after(i)) {
      IdBucket& bucket = index_.buckets[i];
      for (int slot = 0; slot < IdBucket::kSlots; ++slot) {
        if (bucket.ids[slot] == id && bucket.rows[slot] >= 0) return &bucket.rows[slot];
      }
      if (bucket.has_overflowed == 0) return nullptr;
    }
  }

  void insert(int64_t id, int64_t row, std::optional<int64_t> hashed_as = {}) const {
    insert_id(index_, index_.first_bucket_of(hashed_as.value_or(id)), id, static_cast<int32_t>(row),
              [&](int64_t i) -> IdBucket& { return index_.buckets[i]; });
  }

  const TableReader& reader_;
  const IdMapConfig& map_;
  const IdIndex index_;
};

// Calls visit(id, row) for each entry. The row may be hidden.
template <typename Visit>
void for_each_entry(const IdIndex& index, const Visit& visit) {
  for (const IdBucket& bucket : std::span(index.buckets, index.header->buckets)) {
    for (int slot = 0; slot < IdBucket::kSlots; ++slot) {
      if (bucket.rows[slot] != IdBucket::kFree) visit(bucket.ids[slot], bucket.rows[slot]);
    }
  }
}

// A braced list would copy them.
template <typename... Tensors>
std::vector<std::vector<int64_t>> list_of(Tensors... tensors) {
  std::vector<std::vector<int64_t>> list;
  (list.push_back(std::move(tensors)), ...);
  return list;
}

std::vector<std::vector<int64_t>> sorted_tensors(const IdIndex& index) {
  const IdIndexHeader& header = *index.header;
  std::vector<std::vector<std::pair<int64_t, int32_t>>> entries(header.segments);
  std::vector<bool> is_taken(header.rows);
  for_each_entry(index, [&](int64_t id, int32_t row) {
    entries[index.segment_of(id)].emplace_back(id, row);
    is_taken[row] = true;
  });
  std::vector<int64_t> ids;
  std::vector<int64_t> rows;
  for (int64_t segment = 0, free_row = 0; segment < header.segments; ++segment) {
    std::ranges::sort(entries[segment]);
    for (const auto& [id, row] : entries[segment]) {
      ids.push_back(id);
      rows.push_back(row);
    }
    ids.resize(index.segment_rows[segment + 1], kEmptySorted);
    for (; rows.size() < ids.size(); ++free_row) {
      if (!is_taken[free_row]) rows.push_back(free_row);
    }
  }
  std::vector<int64_t> segments(index.segment_rows, index.segment_rows + header.segments + 1);
  segments.resize(kMostSortedSegments + 1, -1);
  return list_of(std::move(ids), std::move(rows), std::move(segments));
}

}  // namespace

void build_id_index(const TableReader& reader, const IdIndex& index) {
  start_id_index(*reader.table().config, index);
  const Builder builder(reader, index);
  if (index.header->kind == IdMapKind::kSorted) builder.add_sorted();
  if (index.header->kind == IdMapKind::kHashed) builder.add_hashed();
  if (index.header->kind == IdMapKind::kKeys) builder.add_keys();
}

Tensor build_id_index(const TableReader& reader) {
  const TableConfig& table = *reader.table().config;
  Tensor bytes = Tensor::vector(ScalarType::kUInt8, id_index_bytes(table));
  build_id_index(reader, IdIndex::at(bytes.view.data, table));
  return bytes;
}

std::vector<std::vector<int64_t>> id_map_tensors(const TableConfig& table, const IdIndex& index) {
  const IdMapConfig& map = *table.id_map;
  if (map.kind == IdMapKind::kModulo) return {};
  if (map.kind == IdMapKind::kSorted) return sorted_tensors(index);
  if (map.kind == IdMapKind::kKeys) {
    std::vector<int64_t> ids(index.header->first_free_row - map.first_row);
    for_each_entry(index, [&](int64_t id, int32_t row) { ids[row - map.first_row] = id; });
    return list_of(std::move(ids));
  }
  std::vector<int64_t> keys(table.rows(), kEmptyHashed);
  for_each_entry(index, [&](int64_t id, int32_t row) {
    keys[row < 0 ? IdBucket::hidden(row) : row] = row < 0 ? id : index.key_of(id);
  });
  return list_of(std::move(keys), std::vector<int64_t>(1, map.total_num_buckets));
}

}  // namespace shardwright
