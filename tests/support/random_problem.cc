#include "shardwright/tests/support/random_problem.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>

#include "shardwright/core/cache_layout.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/core/ties.h"

namespace shardwright {
namespace {

constexpr int kFeatureNames = 8;
constexpr int64_t kPositions = 12;

template <typename T>
void shuffle(std::vector<T>& items, Random& random) {
  for (int64_t i = std::ssize(items) - 1; i > 0; --i)
    std::swap(items[i], items[random.between(0, i)]);
}

template <typename T>
T pick(std::initializer_list<T> choices, Random& random) {
  return choices.begin()[random.between(0, std::ssize(choices) - 1)];
}

TableConfig draw_table(ModuleKind kind, Random& random) {
  TableConfig table{.num_embeddings = random.between(1, 60),
                    .embedding_dim = random.between(1, pick({8, 40, 150}, random)),
                    .data_type = kDataTypes[random.between(0, kDataTypes.size() - 1)]};
  const int64_t first = random.between(0, kFeatureNames - 2);
  for (int64_t f = first, last = first + random.between(0, 1); f <= last; ++f) {
    table.feature_names.push_back("f" + std::to_string(f));
    if (kind == ModuleKind::kPositionWeighted) {
      table.max_feature_lengths.push_back(f % 3 == 0 ? 0 : kPositions);
    }
  }
  if (kind != ModuleKind::kSequence && random.chance(0.4)) table.pooling = Pooling::kMean;
  table.is_weighted = kind == ModuleKind::kPooled && random.chance(0.3);
  if (random.chance(0.2))
    table.num_embeddings_post_pruning = random.between(1, table.num_embeddings);
  return table;
}

// Ascending, from 0 to `extent`. Repeats, which are empty shards, only if allowed.
std::vector<int64_t> draw_cuts(int64_t extent, bool may_repeat, Random& random) {
  std::vector<int64_t> cuts = {0, extent};
  for (int64_t n = random.between(0, 4); n > 0; --n) cuts.push_back(random.between(0, extent));
  std::ranges::sort(cuts);
  if (!may_repeat) cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());
  return cuts;
}

// `elements` as a vector of either index type, perhaps with gaps between them.
TensorView store_indices(const std::vector<int64_t>& elements, Batch& batch, Random& random) {
  const ScalarType type = random.chance(0.5) ? ScalarType::kInt32 : ScalarType::kInt64;
  const Tensor wide = Tensor::matrix(type, std::ssize(elements), pick({1, 1, 3}, random));
  std::memset(wide.view.data, 0x55, wide.view.size_bytes());
  for (int64_t i = 0; i < wide.view.rows(); ++i) {
    std::memcpy(wide.view.at(i), &elements[i], element_bytes(type));
  }
  TensorView view = batch.own(wide).slice_columns(0, 1);
  view.dims = 1;
  return view;
}

struct KeyLimits {
  int64_t id_count = 1000;
  int64_t longest_bag = 40;
};

std::map<std::string, KeyLimits> key_limits(const Model& model) {
  std::map<std::string, KeyLimits> limits = {{"extra", {}}};
  for (const TableRef table : list_tables(model)) {
    for (size_t f = 0; f < table.config->feature_names.size(); ++f) {
      KeyLimits& key = limits[table.config->feature_names[f]];
      key.id_count = std::min(key.id_count, table.config->num_embeddings);
      if (table.config->position_weight_count(f) > 0) key.longest_bag = kPositions;
    }
  }
  return limits;
}

}  // namespace

Model draw_model(Random& random) {
  Model model;
  for (int64_t m = random.between(1, 3); m > 0; --m) {
    ModuleConfig& module = model.modules.emplace_back();
    module.path = "sparse.m" + std::to_string(m);
    module.kind = pick({ModuleKind::kPooled, ModuleKind::kPooled, ModuleKind::kSequence,
                        ModuleKind::kPositionWeighted},
                       random);
    for (int64_t t = random.between(1, 3); t > 0; --t) {
      module.tables.push_back(draw_table(module.kind, random));
      module.tables.back().name = "t" + std::to_string(t);
    }
  }
  Random ties = Random(random).fork(0);
  const ModuleConfig& first = model.modules.front();
  if (const TableConfig owner = first.tables.back();
      !owner.num_embeddings_post_pruning && ties.chance(0.4)) {
    const auto kind = static_cast<ModuleKind>(ties.between(0, 2));
    TableConfig table = draw_table(kind, ties);
    table.name = "tied";
    table.tied_to = first.path + "/" + owner.name;
    table.num_embeddings = owner.num_embeddings;
    table.embedding_dim = owner.embedding_dim;
    table.data_type = owner.data_type;
    table.num_embeddings_post_pruning.reset();
    model.modules.push_back({"sparse.tied", kind, {table}});
  }
  return complete_model(std::move(model));
}

ShardingPlan draw_plan(const Model& model, int world_size, Random& random) {
  ShardingPlan plan{.world_size = world_size, .row_alignment = pick({0, 0, 16, 64}, random)};
  for (const TableRef table : list_tables(model)) {
    const auto type = static_cast<ShardingType>(random.between(0, 3));
    TableSharding& entry =
        plan.tables.emplace_back(TableSharding{table.module->path, table.config->name, type});
    if (const size_t owner = tie_owners(model)[plan.tables.size() - 1];
        table.config->tied_to && random.chance(0.6)) {
      entry = plan.tables[owner];
      entry.module_path = table.module->path;
      entry.table = table.config->name;
      continue;
    }
    const int64_t rows = table.config->rows();
    const int64_t dim = table.config->embedding_dim;
    if (type == ShardingType::kTableWise || type == ShardingType::kReplicated) {
      entry.ranks.resize(world_size);
      std::iota(entry.ranks.begin(), entry.ranks.end(), 0);
      shuffle(entry.ranks, random);
      entry.ranks.resize(type == ShardingType::kTableWise ? 1 : random.between(1, world_size));
      continue;
    }
    const bool by_row = type == ShardingType::kRowWise;
    const std::vector<int64_t> cuts = draw_cuts(by_row ? rows : dim, by_row, random);
    for (size_t i = 0; i + 1 < cuts.size(); ++i) {
      const int64_t size = cuts[i + 1] - cuts[i];
      entry.shards.push_back(by_row ? Block{cuts[i], 0, size, dim} : Block{0, cuts[i], rows, size});
      entry.ranks.push_back(static_cast<int>(random.between(0, world_size - 1)));
    }
    shuffle(entry.shards, random);
  }
  return plan;
}

ShardingPlan with_spill(const Model& model, const ShardingPlan& plan, DeviceType device,
                        Random& random) {
  const Topology topology = topology_for_plan({.compute_device = device}, plan);
  Placement placement = place_plan(model, topology, plan);
  const std::vector<bool> shares = shares_rows(model, placement);
  const std::vector<TableRef> tables = list_tables(model);
  for (size_t t = 0; t < tables.size(); ++t) {
    for (Shard& shard : placement[t].shards) {
      if (shard.rows == 0 || random.chance(0.3)) continue;
      const CacheSizes sizes(*tables[t].config, shard, topology.resident_row_alignment(),
                             spill_of(device));
      shard.storage = {spill_of(device), sizes.least_bytes() + pick({0, 0, 333, 5000}, random)};
    }
    if (shares[t]) placement[t] = placement[tie_owners(model)[t]];
  }
  return to_plan(model, topology, placement);
}

Batch draw_batch(const Model& model, Random& random) {
  const std::map<std::string, KeyLimits> limits = key_limits(model);
  Batch batch;
  for (const auto& [key, unused] : limits) batch.keys.push_back(key);
  shuffle(batch.keys, random);
  const int64_t samples = random.between(0, pick({3, 20, 20, 300}, random));
  const bool variable = random.chance(0.4);

  std::vector<int64_t> values;
  std::vector<int64_t> lengths;
  std::vector<int64_t> inverse;
  for (const std::string& key : batch.keys) {
    const bool shared = variable && random.chance(0.6);
    const int64_t bags = shared ? random.between(samples > 0 ? 1 : 0, samples + 2) : samples;
    const int64_t longest = std::min(limits.at(key).longest_bag, pick<int64_t>({1, 4, 40}, random));
    // Equal lengths, and ids of which none is pruned, have quicker paths.
    const int64_t shortest = random.chance(0.3) ? longest : 0;
    const int64_t least_id = random.between(-1, 0);
    for (int64_t bag = 0; bag < bags; ++bag) {
      lengths.push_back(random.between(shortest, longest));
      for (int64_t i = 0; i < lengths.back(); ++i) {
        values.push_back(random.between(least_id, limits.at(key).id_count - 1));
      }
    }
    if (!variable) continue;
    batch.stride_per_key.push_back(bags);
    for (int64_t b = 0; b < samples; ++b)
      inverse.push_back(shared ? random.between(0, bags - 1) : b);
  }

  batch.values = store_indices(values, batch, random);
  if (random.chance(0.5)) {
    batch.lengths = store_indices(lengths, batch, random);
  } else {
    std::vector<int64_t> offsets(lengths.size() + 1);
    std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
    batch.offsets = store_indices(offsets, batch, random);
  }
  const int64_t step = pick({1, 2}, random);
  std::vector<float> weights(values.size() * step);
  for (float& weight : weights) weight = static_cast<float>(4 * random.unit() - 2);
  batch.weights = batch.own(std::move(weights)).slice_rows(0, std::ssize(values));
  batch.weights->strides[0] = step;
  if (variable) {
    const TensorView flat = store_indices(inverse, batch, random);
    batch.inverse_indices = {flat.data,
                             flat.type,
                             2,
                             {std::ssize(batch.keys), samples},
                             {samples * flat.strides[0], flat.strides[0]}};
  }
  return batch;
}

OutputSpec draw_outputs(const Model& model, Random& random) {
  OutputSpec spec{.dtype = pick({ScalarType::kFloat32, ScalarType::kFloat32, ScalarType::kFloat16,
                                 ScalarType::kBFloat16},
                                random)};
  if (random.chance(0.5)) {
    spec.expand = random.chance(0.7);
    return spec;
  }
  const std::vector<ModelOutput> outputs = list_outputs(model);
  bool may_join = false;
  for (int64_t n = random.between(1, 6); n > 0; --n) {
    const ModelOutput& output = outputs[random.between(0, std::ssize(outputs) - 1)];
    if (!may_join || output.is_sequence || random.chance(0.3)) {
      spec.groups.push_back({"g" + std::to_string(n)});
    }
    spec.groups.back().outputs.push_back(output.full_name);
    may_join = !output.is_sequence;
  }
  return spec;
}

}  // namespace shardwright
