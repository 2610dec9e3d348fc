// The names that TorchRec's state_dict gives a table's tensors.

#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shardwright/core/model.h"

namespace shardwright {

// These follow a table's prefix.
inline constexpr const char* kWeightSuffix = ".weight";
inline constexpr const char* kScaleSuffix = ".weight_qscale";
inline constexpr const char* kBiasSuffix = ".weight_qbias";
inline constexpr const char* kRemappingSuffix = ".index_remapping";

// Each function lists every name in use. The first is that of a quantized TorchRec module, and the
// one that Shardwright writes.

// "ebc.embedding_bags.movie".
std::vector<std::string> table_prefixes(TableRef table);

// The int64 tensors of a table's id map. These are their places in the list.
inline constexpr size_t kMapIds = 0;
inline constexpr size_t kSortedRows = 1;
inline constexpr size_t kSortedSegments = 2;
inline constexpr size_t kHashedBuckets = 1;
std::vector<std::string> id_map_tensor_names(TableRef table, IdMapKind kind);
// Empty if the table has no id map.
std::vector<std::string> id_map_tensor_names(TableRef table);

// The tensor of TorchRec's in-training pruning, whose ids Shardwright does not map.
std::string itep_tensor_name(TableRef table);

// Each prefix with each suffix.
std::vector<std::string> table_tensor_names(TableRef table);

// "ebc.feature_processor.position_weights.history".
std::vector<std::string> position_weight_names(const ModuleConfig& module,
                                               std::string_view feature);

// What the names of a quantized module's kernel bookkeeping start with. It holds no weights.
std::string bookkeeping_prefix(const ModuleConfig& module);

}  // namespace shardwright
