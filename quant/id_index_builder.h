// From the tensors in which TorchRec saves an id map to an IdIndex, and back.

#pragma once

#include <cstdint>
#include <vector>

#include "shardwright/core/id_index.h"
#include "shardwright/quant/table_reader.h"

namespace shardwright {

// Fills in the index of the reader's table, on the host. Throws if the tensors are not a valid map.
void build_id_index(const TableReader& reader, const IdIndex& index);

// The same, in memory of its own.
Tensor build_id_index(const TableReader& reader);

// The tensors, beside id_map_tensor_names(), that give the same rows as `index`.
std::vector<std::vector<int64_t>> id_map_tensors(const TableConfig& table, const IdIndex& index);

// Stores a row for an id, from bucket `first` on. bucket_at(i) gives bucket i, to be written.
template <typename BucketAt>
void insert_id(const IdIndex& index, int64_t first, int64_t id, int32_t row,
               const BucketAt& bucket_at) {
  for (int64_t i = first;; i = index.bucket_after(i)) {
    IdBucket& bucket = bucket_at(i);
    for (int slot = 0; slot < IdBucket::kSlots; ++slot) {
      if (bucket.rows[slot] != IdBucket::kFree) continue;
      bucket.ids[slot] = id;
      bucket.rows[slot] = row;
      return;
    }
    bucket.has_overflowed = 1;
  }
}

}  // namespace shardwright
