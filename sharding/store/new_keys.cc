#include "shardwright/sharding/store/new_keys.h"

#include <cstring>

#include "shardwright/core/error.h"
#include "shardwright/quant/id_index_builder.h"
#include "shardwright/sharding/store/arena_store.h"
#include "shardwright/sharding/store/gpu_ranks.h"

namespace shardwright {

NewKeys::NewKeys(const ResidentWeights& weights, const ResidentTable& table)
    : weights_(weights),
      table_(table),
      memory_(table.id_index_on_host()),
      index_(IdIndex::at(memory_.view.data, *table.table.config)),
      first_free_row_(index_.header->first_free_row) {}

std::vector<int64_t> NewKeys::rows_of(std::span<const int64_t> ids) {
  const IdIndexHeader& header = *index_.header;
  std::vector<int64_t> rows;
  rows.reserve(ids.size());
  for (const int64_t id : ids) {
    const int64_t row = header.kind == IdMapKind::kModulo
                            ? floor_mod(id, header.rows)
                            : index_.find(id, index_.first_bucket_of(id));
    rows.push_back(row == kPrunedId && header.kind == IdMapKind::kKeys ? add(id) : row);
  }
  return rows;
}

int64_t NewKeys::add(int64_t id) {
  const auto [entry, is_new] = added_.try_emplace(id, first_free_row_);
  if (!is_new) return entry->second;
  // A row for misses that follows the list ends it.
  if (first_free_row_ == index_.header->rows || first_free_row_ == index_.header->miss_row) {
    refuse("{}: id {} is new, but its id map has no free row left; reload a larger table",
           table_.table.label(), id);
  }
  insert_id(index_, index_.first_bucket_of(id), id, static_cast<int32_t>(first_free_row_),
            [&](int64_t i) -> IdBucket& {
              return changed_.try_emplace(i, index_.buckets[i]).first->second;
            });
  return first_free_row_++;
}

std::vector<ShardStore::Write> NewKeys::prepare_writes() const {
  return prepare(changed_, first_free_row_);
}

std::vector<ShardStore::Write> NewKeys::prepare_undoing() const {
  std::map<int64_t, IdBucket> unchanged = changed_;
  for (auto& [number, bucket] : unchanged) bucket = index_.buckets[number];
  return prepare(unchanged, index_.header->first_free_row);
}

// The index is written as a table whose rows are its cache lines. The first is the header's.
std::vector<ShardStore::Write> NewKeys::prepare(const std::map<int64_t, IdBucket>& buckets,
                                                int64_t first_free_row) const {
  if (added_.empty()) return {};
  const Tensor bytes = Tensor::matrix(ScalarType::kUInt8, std::ssize(buckets) + 1, kCacheLineBytes);
  std::memcpy(bytes.view.data, static_cast<const void*>(index_.header), kCacheLineBytes);
  std::memcpy(bytes.view.data + offsetof(IdIndexHeader, first_free_row), &first_free_row,
              sizeof(first_free_row));
  std::vector<int64_t> lines = {0};
  const int64_t first_line =
      (reinterpret_cast<const std::byte*>(index_.buckets) - memory_.view.data) / kCacheLineBytes;
  for (const auto& [number, bucket] : buckets) {
    std::memcpy(bytes.view.at(std::ssize(lines)), &bucket, sizeof(bucket));
    lines.push_back(first_line + number);
  }

  std::vector<ShardStore::Write> writes;
  for (const ResidentShard& part : table_.shards) {
    if (part.memory == nullptr) continue;
    const MutableTensorView index = part.id_index(*table_.table.config);
    const ResidentColumns as_rows{
        {.rows = index.rows() / kCacheLineBytes, .row_stride_bytes = kCacheLineBytes},
        {{0, index.data}}};
    GpuRanks* const gpus = weights_.gpus();
    cuda::Stream* const stream = gpus ? gpus->at(part.shard.rank).stream.get() : nullptr;
    writes.push_back(make_arena_store(as_rows, stream)->prepare_write(lines, bytes));
  }
  return writes;
}

}  // namespace shardwright
