// Tables whose values can be checked by eye: row r, column c holds 100 * r + c, or -100 * r + c if
// the table's name starts with 'u'. They are built already quantized, so that this is exact.

#pragma once

#include <string>
#include <vector>

#include "shardwright/inference/memory_weights.h"
#include "shardwright/quant/checkpoint_names.h"
#include "shardwright/quant/row_codec.h"
#include "shardwright/sharding/sharded_model.h"

namespace shardwright {

using Rows = std::vector<std::vector<float>>;

// INT8 or INT4, with at most 20 rows and 16 columns.
inline ShardedModel load_counting_tables(std::vector<TableConfig> tables,
                                         std::vector<TableSharding> plan,
                                         const RuntimeOptions& options = {}) {
  Model model = complete_model({{{.tables = std::move(tables)}}});
  state_data_types(model);
  MemoryWeights weights;
  for (const TableRef table : list_tables(model)) {
    const TableConfig& config = *table.config;
    const Tensor rows = Tensor::matrix(ScalarType::kUInt8, config.rows(),
                                       checkpoint_row_bytes(config.type(), config.embedding_dim));
    std::vector<uint8_t> codes(config.embedding_dim);
    for (size_t c = 0; c < codes.size(); ++c) codes[c] = static_cast<uint8_t>(c);
    for (int64_t r = 0; r < config.rows(); ++r) {
      write_scale({1, static_cast<float>((config.name[0] == 'u' ? -100 : 100) * r)},
                  rows.view.at(r));
      pack_codes(config.type(), codes, rows.view.at(r, header_bytes(config.type())));
    }
    weights.add(table_prefixes(table).front() + kWeightSuffix, rows);
  }
  return ShardedModel::load(model, {.world_size = 4}, {std::move(plan)}, weights, options);
}

// The same table under each sharding type.
inline std::vector<TableSharding> every_layout(const std::string& table) {
  return {{"ebc", table, ShardingType::kTableWise, {2}},
          {"ebc", table, ShardingType::kColumnWise, {2, 0, 3, 1}},
          {"ebc", table, ShardingType::kRowWise, {1, 0}},
          {"ebc", table, ShardingType::kReplicated}};
}

// first, first + step, ...
inline std::vector<float> counting(float first, int count, float step = 1) {
  std::vector<float> row(count);
  for (int c = 0; c < count; ++c) row[c] = first + step * static_cast<float>(c);
  return row;
}

inline Rows rows_of(const TensorView& view) {
  Rows rows(view.rows(), std::vector<float>(view.columns()));
  for (int64_t i = 0; i < view.size(); ++i) {
    rows[i / view.columns()][i % view.columns()] =
        float_at(view, i / view.columns(), i % view.columns());
  }
  return rows;
}

}  // namespace shardwright
