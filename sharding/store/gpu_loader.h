// Fills shards that lie on GPUs.

#pragma once

#include "shardwright/quant/table_reader.h"
#include "shardwright/sharding/store/resident_weights.h"

namespace shardwright {

// Whether the table is a float tensor on the shard's own GPU.
bool can_quantize_in_place(const TableReader& reader, const ResidentShard& part);

// Quantizes all the shard's rows without their leaving the GPU, and waits. It refuses the rows that
// the CPU does, in the same words.
void quantize_in_place(const TableReader& reader, const ResidentShard& part);

// Cuts the shard's columns from whole stored rows on the host, the first of which is `first_row`.
void upload_rows(DataType type, const TensorView& rows, int64_t first_row,
                 const ResidentShard& part);

}  // namespace shardwright
