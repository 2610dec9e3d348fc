#include "shardwright/tests/support/edited_weights.h"

#include <cstring>

#include "shardwright/core/ties.h"
#include "shardwright/quant/checkpoint_names.h"

namespace shardwright {

TensorView FloatRows::rows() const {
  return TensorView::matrix(view_of(values).data, ScalarType::kFloat32, std::ssize(ids),
                            table.config->embedding_dim);
}

FloatRows draw_rows(const Model& model, int64_t most_ids, Random& random) {
  const std::vector<TableRef> tables = list_tables(model);
  FloatRows update{tables[random.between(0, std::ssize(tables) - 1)]};
  const TableConfig& config = *update.table.config;
  update.ids.resize(random.between(0, most_ids));
  for (int64_t& id : update.ids) id = random.between(0, config.num_embeddings - 1);
  update.values.resize(update.ids.size() * config.embedding_dim);
  for (float& value : update.values) value = static_cast<float>(random.between(-3000, 3000)) / 999;
  return update;
}

EditedWeights::EditedWeights(const Model& model, uint64_t seed) : base_(model, seed) {
  const std::vector<TableRef> tables = list_tables(model);
  const std::vector<size_t> owners = tie_owners(model);
  const auto name = [&](size_t t) { return table_prefixes(tables[t]).front() + kWeightSuffix; };
  for (size_t t = 0; t < tables.size(); ++t) owners_[name(t)] = name(owners[t]);
}

int64_t EditedWeights::edit(const FloatRows& update) {
  const std::string prefix = table_prefixes(update.table).front();
  const int64_t dim = update.table.config->embedding_dim;
  int64_t pruned_ids = 0;
  auto values = update.values.begin();
  for (int64_t row : update.ids) {
    if (find(prefix + kRemappingSuffix)) {
      base_.read_rows(prefix + kRemappingSuffix, row, 1, reinterpret_cast<std::byte*>(&row));
    }
    if (row < 0) ++pruned_ids;
    if (row >= 0) edits_[owners_.at(prefix + kWeightSuffix)][row].assign(values, values + dim);
    values += dim;
  }
  return pruned_ids;
}

void EditedWeights::read_rows(const std::string& name, int64_t begin, int64_t count,
                              std::byte* out) const {
  base_.read_rows(name, begin, count, out);
  const auto found = edits_.find(owners_.contains(name) ? owners_.at(name) : name);
  if (found == edits_.end()) return;
  const auto end = found->second.lower_bound(begin + count);
  for (auto edit = found->second.lower_bound(begin); edit != end; ++edit) {
    const size_t bytes = edit->second.size() * sizeof(float);
    std::memcpy(out + (edit->first - begin) * bytes, edit->second.data(), bytes);
  }
}

std::map<std::string, std::string> contents_of(const WeightSource& source) {
  std::map<std::string, std::string> tensors;
  for (const std::string& name : source.names()) {
    const TensorInfo info = *source.find(name);
    int64_t bytes = element_bytes(info.type);
    for (const int64_t size : info.shape) bytes *= size;
    std::string& text = tensors[name] = std::string(bytes, '\0');
    source.read_rows(name, 0, info.shape[0], reinterpret_cast<std::byte*>(text.data()));
  }
  return tensors;
}

}  // namespace shardwright
