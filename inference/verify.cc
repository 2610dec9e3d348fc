#include "shardwright/inference/verify.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

namespace shardwright {

Comparison compare_with_reference(const Model& model, const WeightSource& weights,
                                  const Batch& batch, std::span<const NamedOutput> outputs,
                                  const ProgressCallback& progress,
                                  const std::vector<bool>& reordered_tables) {
  const Reference reference(model, weights, batch);
  if (!std::ranges::equal(reference.outputs(), outputs, {}, &ModelOutput::full_name,
                          &NamedOutput::full_name)) {
    return {.not_identical = 1,
            .out_of_bound = 1,
            .first_fault = "the outputs' names or order are not the model's"};
  }
  Comparison total;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const ModelOutput& output = reference.outputs()[i];
    Comparison one = compare_output(reference.compute(output), outputs[i]);
    if (!reordered_tables.empty() && reordered_tables[output.table] && one.out_of_bound == 0) {
      one = {.values = one.values, .largest_error = one.largest_error};
    }
    total += one;
    if (progress) progress(static_cast<int64_t>(i) + 1, std::ssize(outputs));
  }
  return total;
}

std::vector<bool> reordered_tables(const Model& model, const ShardingPlan& plan) {
  std::set<std::pair<std::string_view, std::string_view>> row_wise;
  for (const TableSharding& table : plan.tables) {
    if (table.sharding_type == ShardingType::kRowWise)
      row_wise.emplace(table.module_path, table.table);
  }
  std::vector<bool> reordered;
  for (const auto [module, table] : list_tables(model)) {
    reordered.push_back(table->pooling != Pooling::kNone &&
                        row_wise.contains({module->path, table->name}));
  }
  return reordered;
}

}  // namespace shardwright
