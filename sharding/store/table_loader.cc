#include "shardwright/sharding/store/table_loader.h"

#include <algorithm>

#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/quant/id_index_builder.h"
#include "shardwright/quant/row_codec.h"
#include "shardwright/sharding/store/disk_store.h"
#include "shardwright/sharding/store/gpu_loader.h"

namespace shardwright {

constexpr int64_t kRemappingChunk = TableReader::kRemappingChunk;

void load_chunk(const TableReader& reader, const ResidentTable& table, int64_t begin, int64_t end) {
  const TableConfig& config = *table.table.config;
  std::optional<Tensor> rows;  // The chunk: a copy, or the first shard that has all of it.
  for (const ResidentShard& part : table.shards) {
    const int64_t first = std::max(begin, part.shard.row_offset);
    const int64_t count = std::min(end, part.shard.row_offset + part.shard.rows) - first;
    if (count <= 0 || part.memory == nullptr) continue;
    if (part.row_memory == nullptr && part.on_disk == nullptr) continue;
    if (can_quantize_in_place(reader, part)) {
      if (first == part.shard.row_offset) quantize_in_place(reader, part);
      continue;
    }
    if (!rows && reader.is_float() && part.row_device().type == DeviceType::kCpu &&
        count == end - begin && part.shard.columns == config.embedding_dim) {
      rows = Tensor{part.rows(begin, count)};
      reader.quantize_into(begin, rows->view);
      continue;
    }
    if (!rows) rows = reader.read_rows(begin, end - begin);
    const DataType type = config.type();
    const TensorView own = rows->view.slice_rows(first - begin, count);
    if (part.on_disk != nullptr) {
      part.on_disk->record(first, own);
      continue;
    }
    if (part.row_device().type != DeviceType::kCpu) {
      upload_rows(type, own, first, part);
      continue;
    }
    copy_columns({type, part.shard.column_offset, 0, part.shard.columns}, own,
                 part.rows(first, count));
  }
}

void load_side_data(const TableReader& reader, const ResidentTable& table) {
  const TableConfig& config = *table.table.config;
  std::vector<ResidentShard> held = table.shards;
  std::erase_if(held, [](const ResidentShard& part) { return part.memory == nullptr; });
  if (held.empty()) return;
  for (int64_t id = 0; table.has_remapping && id < config.num_embeddings; id += kRemappingChunk) {
    const int64_t count = std::min(kRemappingChunk, config.num_embeddings - id);
    const Tensor map = reader.read_remapping(id, count);
    for (const ResidentShard& part : held) {
      cuda::copy_anywhere(map.view, part.remapping(config).slice_rows(id, count));
    }
  }
  if (config.id_map) {
    const bool is_in_place = held.front().device.type == DeviceType::kCpu;
    const Tensor index =
        is_in_place ? Tensor{held.front().id_index(config)} : build_id_index(reader);
    if (is_in_place) build_id_index(reader, IdIndex::at(index.view.data, config));
    for (const ResidentShard& part : std::span(held).subspan(is_in_place ? 1 : 0)) {
      cuda::copy_anywhere(index.view, part.id_index(config));
    }
  }
  for (size_t f = 0; f < config.max_feature_lengths.size(); ++f) {
    const std::vector<float> weights = reader.read_position_weights(f);
    for (const ResidentShard& part : held) {
      cuda::copy_anywhere(view_of(weights), part.position_weight_vector(config, f));
    }
  }
}

}  // namespace shardwright
