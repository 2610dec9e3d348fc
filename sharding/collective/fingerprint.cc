#include "shardwright/sharding/collective/fingerprint.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "shardwright/core/digest.h"

namespace shardwright {
namespace {

// Evenly spaced, the first and the last among them.
constexpr int64_t kSampledRows = 16;

void add_sample(const WeightSource& source, const std::string& name, Digest& digest) {
  const std::optional<TensorInfo> info = source.find(name);
  if (!info) return;
  digest.add(info->type);
  int64_t entry_bytes = element_bytes(info->type);
  for (size_t d = 0; d < info->shape.size(); ++d) {
    digest.add(info->shape[d]);
    if (d > 0) entry_bytes *= info->shape[d];
  }
  if (info->shape.empty() || entry_bytes == 0) return;
  const int64_t rows = info->shape[0];
  const int64_t samples = std::min(rows, kSampledRows);
  std::vector<std::byte> entry(entry_bytes);
  for (int64_t i = 0; i < samples; ++i) {
    source.read_rows(name, i == 0 ? 0 : even_cut(rows - 1, samples - 1, i), 1, entry.data());
    digest.add(entry);
  }
}

void add_id_map(const IdMapConfig& map, Digest& digest) {
  const auto& [kind, ids, uses_segments, buckets, segments, probes, divides, opt_in, reserved,
               drops, first_row, miss_row] = map;
  digest.add(kind).add(ids).add(uses_segments).add(buckets).add(std::as_bytes(std::span(segments)));
  digest.add(probes).add(divides).add(opt_in).add(std::bit_cast<uint64_t>(reserved)).add(drops);
  digest.add(first_row).add(miss_row.value_or(-1));
}

}  // namespace

uint64_t digest_model(const Model& model) {
  Digest digest;
  for (const auto [module, table] : list_tables(model)) {
    digest.add(module->path).add(module->kind).add(table->name).add(table->num_embeddings);
    digest.add(table->rows()).add(table->embedding_dim).add(table->pooling).add(table->type());
    digest.add(table->tied_to.value_or(""))
        .add(table->is_weighted)
        .add(table->feature_names.size());
    if (table->id_map) add_id_map(*table->id_map, digest);
    for (size_t f = 0; f < table->feature_names.size(); ++f) {
      digest.add(table->feature_names[f]).add(table->position_weight_count(f));
    }
  }
  return digest.value();
}

uint64_t digest_plan(const Placement& placement, const Topology& topology) {
  Digest digest;
  digest.add(topology.resident_row_alignment());
  for (const TablePlacement& table : placement) {
    digest.add(table.sharding_type).add(table.shards.size());
    for (const Shard& shard : table.shards) {
      digest.add(shard.rank).add(shard.row_offset).add(shard.rows);
      digest.add(shard.column_offset).add(shard.columns);
      if (shard.storage.spills()) digest.add(shard.storage.spill);
    }
  }
  return digest.value();
}

uint64_t digest_weights(const WeightSource& source, std::span<const TableReader> readers) {
  Digest digest;
  if (const std::string content = source.content_digest(); !content.empty()) {
    return digest.add(content).value();  // And no rank reads outside its own slices.
  }
  for (const TableReader& reader : readers) {
    for (const std::string& name : reader.tensor_names()) add_sample(source, name, digest);
  }
  return digest.value();
}

}  // namespace shardwright
