// Fills the shards of a table that this process holds.

#pragma once

#include "shardwright/quant/table_reader.h"
#include "shardwright/sharding/store/resident_weights.h"

namespace shardwright {

// Rows [begin, end), which are one of TableChunks. Those of a shard on disk are only checked, and
// those of a mapped one are not read.
void load_chunk(const TableReader& reader, const ResidentTable& table, int64_t begin, int64_t end);

// Its remapping, id map and position weights.
void load_side_data(const TableReader& reader, const ResidentTable& table);

}  // namespace shardwright
