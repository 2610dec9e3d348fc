#include "shardwright/inference/random_weights.h"

#include <algorithm>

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
  const auto add = [&](const std::string& name, TensorInfo info, int64_t remapped_rows = 0) {
    tensors_.emplace(name,
                     Entry{std::move(info), Random(seed).fork(tensors_.size()), remapped_rows});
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
      add(prefix + kRemappingSuffix, {ScalarType::kInt64, {config.num_embeddings}}, config.rows());
    }
    for (size_t f = 0; f < config.max_feature_lengths.size(); ++f) {
      if (config.position_weight_count(f) == 0) continue;
      add(position_weight_names(*table.module, config.feature_names[f]).front(),
          {ScalarType::kFloat32, {config.position_weight_count(f)}});
    }
  }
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
    if (entry.remapped_rows > 0) {
      reinterpret_cast<int64_t*>(out)[i] =
          random.chance(0.25) ? kPrunedId : random.between(0, entry.remapped_rows - 1);
    } else {
      fill_row(random, columns, reinterpret_cast<float*>(out) + i * columns);
    }
  }
}

}  // namespace shardwright
