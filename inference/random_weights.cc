#include "shardwright/inference/random_weights.h"

#include <algorithm>

#include "shardwright/core/id_index.h"
#include "shardwright/core/ties.h"
#include "shardwright/quant/checkpoint_names.h"
#include "shardwright/quant/resident_columns.h"

namespace shardwright {
namespace {

// In [-1, 1), from the low 16 bits.
float signed_unit(uint64_t bits) {
  return static_cast<float>(static_cast<int16_t>(bits)) * 0x1p-15F;
}

void fill_row(Random random, int64_t columns, float* row) {
  const uint64_t shape = random.bits();
  const float spread = 0.55F + 0.45F * signed_unit(shape);
  const float centre = 0.25F * signed_unit(shape >> 16);
  uint64_t bits = 0;
  for (int64_t c = 0; c < columns; ++c, bits >>= 16) {
    if (c % 4 == 0) bits = random.bits();
    row[c] = centre + spread * signed_unit(bits);
  }
}

}  // namespace

RandomWeights::RandomWeights(const Model& model, uint64_t seed) {
  const auto add = [&](const std::string& name, TensorInfo info,
                       decltype(Entry::entry_at) entry_at = {}) {
    tensors_.emplace(
        name, Entry{std::move(info), Random(seed).fork(tensors_.size()), std::move(entry_at)});
  };
  const std::vector<size_t> owners = tie_owners(model);
  std::vector<Entry*> weights;  // By table index.
  for (const TableRef table : list_tables(model)) {
    const TableConfig& config = *table.config;
    const std::string prefix = table_prefixes(table).front();
    add(prefix + kWeightSuffix, {ScalarType::kFloat32, {config.rows(), config.embedding_dim}});
    Entry* own = weights.emplace_back(&tensors_.at(prefix + kWeightSuffix));
    own->random = weights[owners[weights.size() - 1]]->random;
    if (config.num_embeddings_post_pruning) {
      add(prefix + kRemappingSuffix, {ScalarType::kInt64, {config.num_embeddings}},
          [rows = config.rows()](int64_t /*id*/, Random random) {
            return random.chance(0.25) ? kPrunedId : random.between(0, rows - 1);
          });
    }
    if (config.id_map) add_id_map(table, seed);
    for (size_t f = 0; f < config.max_feature_lengths.size(); ++f) {
      if (config.position_weight_count(f) == 0) continue;
      add(position_weight_names(*table.module, config.feature_names[f]).front(),
          {ScalarType::kFloat32, {config.position_weight_count(f)}});
    }
  }
}

void RandomWeights::add_id_map(TableRef table, uint64_t seed) {
  const IdMapConfig& map = *table.config->id_map;
  const int64_t rows = table.config->rows();
  const std::vector<std::string> names = id_map_tensor_names(table);
  const auto add = [&](size_t tensor, int64_t size, decltype(Entry::entry_at) entry_at) {
    tensors_.emplace(names[tensor], Entry{{ScalarType::kInt64, {size}},
                                          Random(seed).fork(tensors_.size()),
                                          std::move(entry_at)});
  };
  const auto rising = [](int64_t place, Random random) { return 2 * place + random.between(0, 1); };
  if (map.kind == IdMapKind::kKeys) add(kMapIds, (rows - map.first_row) * 3 / 4, rising);
  if (map.kind == IdMapKind::kHashed) {  // Few of a large table's are where a probe would look.
    add(kMapIds, rows, [=](int64_t /*row*/, Random random) { return random.between(-1, rows); });
  }
  if (map.kind != IdMapKind::kSorted) return;
  add(kMapIds, rows, [=](int64_t place, Random random) {
    return place < rows * 3 / 4 ? rising(place, random) : INT64_MAX;
  });
  add(kSortedRows, rows, [=](int64_t place, Random /*random*/) { return rows - 1 - place; });
  add(kSortedSegments, kMostSortedSegments + 1,
      [=](int64_t place, Random /*random*/) { return place < 2 ? place * rows : -1; });
}

std::vector<std::string> RandomWeights::names() const {
  std::vector<std::string> result(tensors_.size());
  std::ranges::transform(tensors_, result.begin(), [](const auto& entry) { return entry.first; });
  return result;
}

std::optional<TensorInfo> RandomWeights::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? std::nullopt : std::optional(found->second.info);
}

void RandomWeights::read_rows(const std::string& name, int64_t begin, int64_t count,
                              std::byte* out) const {
  const Entry& entry = tensors_.at(name);
  const int64_t columns = entry.info.shape.size() == 2 ? entry.info.shape[1] : 1;
  for (int64_t i = 0; i < count; ++i) {
    Random random = entry.random.fork(begin + i);
    if (entry.entry_at) {
      reinterpret_cast<int64_t*>(out)[i] = entry.entry_at(begin + i, random);
    } else {
      fill_row(random, columns, reinterpret_cast<float*>(out) + i * columns);
    }
  }
}

}  // namespace shardwright
