#include "shardwright/inference/choose_types.h"

#include <algorithm>
#include <array>
#include <limits>
#include <vector>

#include "shardwright/core/error.h"
#include "shardwright/quant/table_chunks.h"

namespace shardwright {
namespace {

// Beside kDataTypes. Infinite for a type that cannot hold some row.
using TypeErrors = std::array<QuantizationError, kDataTypes.size()>;

TypeErrors measure(const TensorView& values) {
  const Tensor scratch = Tensor::matrix(ScalarType::kUInt8, values.rows(),
                                        std::max(row_bytes(DataType::kFp32, values.columns()),
                                                 row_bytes(DataType::kInt8, values.columns())));
  TypeErrors errors;
  for (size_t i = 0; i < kDataTypes.size(); ++i) {
    if (kDataTypes[i] == DataType::kFp32) continue;
    if (quantize_rows(kDataTypes[i], values, scratch.view, &errors[i]) >= 0) {
      errors[i].squared_error = std::numeric_limits<double>::infinity();
    }
  }
  return errors;
}

DataType smallest_within(const TypeErrors& errors, int64_t dim, double max_error) {
  std::vector<DataType> within;
  for (size_t i = 0; i < kDataTypes.size(); ++i) {
    if (errors[i].relative_rms() <= max_error) within.push_back(kDataTypes[i]);
  }
  return std::ranges::min(within, {}, [dim](DataType type) { return row_bytes(type, dim); });
}

}  // namespace

Model choose_data_types(Model model, const WeightSource& weights, double max_error,
                        Executor& executor, const ProgressCallback& progress) {
  if (!(max_error >= 0 && max_error <= 1)) {
    refuse("the largest relative error is {}, but must be from 0 to 1, such as 0.01", max_error);
  }
  model = complete_model(std::move(model));
  const auto aliased = std::make_shared<const AliasedWeights>(weights, model);
  std::vector<TableReader> readers;
  std::vector<TableConfig*> tables;
  for (ModuleConfig& module : model.modules) {
    for (TableConfig& table : module.tables) {
      TableReader reader(aliased, {&module, &table});
      if (!reader.is_float()) continue;
      readers.push_back(std::move(reader));
      tables.push_back(&table);
    }
  }

  // Kept by chunk and added in order, so that the choice does not depend on the threads.
  const TableChunks chunks(readers);
  std::vector<TypeErrors> chunk_errors(chunks.size());
  chunks.for_each(executor, progress, [&](const TableChunk& chunk) {
    chunk_errors[chunk.number] =
        measure(readers[chunk.table].read_floats(chunk.first_row, chunk.rows).view);
  });
  std::vector<TypeErrors> errors(tables.size());
  for (int64_t c = 0; c < chunks.size(); ++c) {
    for (size_t i = 0; i < kDataTypes.size(); ++i) errors[chunks[c].table][i] += chunk_errors[c][i];
  }
  for (size_t t = 0; t < tables.size(); ++t) {
    tables[t]->data_type = smallest_within(errors[t], tables[t]->embedding_dim, max_error);
  }
  return model;
}

}  // namespace shardwright
