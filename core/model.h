// A model's embedding tables as plain values. Field names are TorchRec's.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardwright/core/enum_names.h"
#include "shardwright/core/id_map.h"
#include "shardwright/core/row_format.h"

namespace shardwright {

enum class Pooling { kSum, kMean, kNone };
constexpr auto enum_names(Pooling) { return std::array{"SUM", "MEAN", "NONE"}; }

enum class ShardingType { kTableWise, kColumnWise, kRowWise, kReplicated };
constexpr auto enum_names(ShardingType) {
  return std::array{"table_wise", "column_wise", "row_wise", "data_parallel"};
}

enum class ModuleKind { kPooled, kSequence, kPositionWeighted };
constexpr auto enum_names(ModuleKind) {
  return std::array{"EmbeddingBagCollection", "EmbeddingCollection",
                    "FeatureProcessedEmbeddingBagCollection"};
}

// The narrowest column shard that the planner proposes, unless a table states its own.
inline constexpr int64_t kDefaultMinPartition = 32;

// What a plan may do with a table. A constraint that is stated binds supplied plans too.
struct Constraints {
  std::optional<std::vector<ShardingType>> sharding_types;
  std::optional<std::vector<int>> ranks;
  std::optional<int64_t> min_partition;  // Least width of a column shard.
  std::optional<std::string> colocate;   // The tables of one group lie whole on one rank.

  bool allows(ShardingType type) const;
  bool allows_rank(int rank) const;
  bool operator==(const Constraints&) const = default;
};

struct TableConfig {
  std::string name;
  int64_t num_embeddings = 0;
  int64_t embedding_dim = 0;
  std::vector<std::string> feature_names;
  Pooling pooling = Pooling::kSum;
  // Unstated means INT8, but then a quantized checkpoint that could be another type is refused.
  std::optional<DataType> data_type;
  bool is_weighted = false;

  // One entry per feature.
  std::vector<double> pooling_factors;       // Expected ids per bag.
  std::vector<int64_t> batch_sizes;          // Bags per batch; empty means one per sample.
  std::vector<int64_t> max_feature_lengths;  // Position weights; empty or 0 means none.

  std::optional<int64_t> num_embeddings_post_pruning;
  Constraints constraints;
  // The "<module path>/<name>" of an earlier table, whose weight this one shares (core/ties.h).
  std::optional<std::string> tied_to;
  std::optional<IdMapConfig> id_map;  // Unset: ids are rows.
  // The k-th most popular row is read in proportion to k^-this. Unset: as the topology's costs say.
  std::optional<double> zipf_exponent;

  DataType type() const { return data_type.value_or(DataType::kInt8); }
  // The rows that are stored, and that a plan divides.
  int64_t rows() const { return num_embeddings_post_pruning.value_or(num_embeddings); }
  int64_t bags_per_batch(size_t feature, int64_t batch_size) const {
    return batch_sizes.empty() ? batch_size : batch_sizes[feature];
  }
  double ids_per_batch(int64_t batch_size) const;  // Expected, of all its features.
  int64_t position_weight_count(size_t feature) const {
    return max_feature_lengths.empty() ? 0 : max_feature_lengths[feature];
  }
  bool operator==(const TableConfig&) const = default;
};

struct ModuleConfig {
  std::string path = "ebc";  // Dotted, as in a state_dict; empty for the root module.
  ModuleKind kind = ModuleKind::kPooled;
  std::vector<TableConfig> tables;
  // It is one nn.EmbeddingBag or nn.Embedding, so its one table's tensors lie right under `path`.
  // A batch's weights are optional for it.
  bool is_plain = false;

  bool operator==(const ModuleConfig&) const = default;
};

struct Model {
  std::vector<ModuleConfig> modules;
  int64_t batch_size = 512;

  bool operator==(const Model&) const = default;
};

// Fills in default feature names and pooling factors, gives sequence tables pooling NONE, and
// throws if the model is invalid. Every other function that takes a Model expects a completed one.
// Completing twice changes nothing.
Model complete_model(Model model);

// Makes the default explicit for each table whose data_type is unstated.
void state_data_types(Model& model);

// A table with its module. Valid while the Model is alive and unchanged.
struct TableRef {
  const ModuleConfig* module = nullptr;
  const TableConfig* config = nullptr;

  // For messages: "table 'movie' in 'ebc'".
  std::string label() const;
  // "ebc/movie".
  std::string full_name() const { return module->path + "/" + config->name; }
};

std::vector<std::string> module_paths(const Model& model);

// Module by module, in config order. A "table index" anywhere is a position in this list.
std::vector<TableRef> list_tables(const Model& model);

}  // namespace shardwright
