#include "shardwright/sharding/lookup/lookup_plan.h"

#include <unordered_map>

namespace shardwright {
namespace {

// At batch 512, within a factor of 1.5 of the times on the grid of docs/performance.md.
constexpr float kIdNs = 2;
constexpr float kIdNsPerRowByte = 0.06F;
constexpr float kOutputRowNs = 5;
constexpr float kOutputNsPerByte = 0.06F;

class ScheduleBuilder {
 public:
  explicit ScheduleBuilder(Schedule& schedule)
      : schedule_(schedule), seen_(schedule.layout->outputs.size()) {}

  void add(size_t matrix, const OutputSlot& slot) {
    const ModelOutput& output = schedule_.layout->outputs[slot.output];
    const ResidentTable& table = schedule_.weights->tables()[output.table];
    const TableConfig& config = *table.table.config;
    const size_t feature = feature_index(config.feature_names[output.feature]);
    const bool weighted = config.is_weighted && table.table.module->kind == ModuleKind::kPooled;
    const int64_t positions = config.position_weight_count(output.feature);
    const bool is_first = !seen_[slot.output];
    seen_[slot.output] = true;

    schedule_.matrix_features[matrix].push_back(feature);
    if (is_first) {
      schedule_.demands.push_back(
          {&table, slot.output, feature, weighted, positions == 0 ? kUnlimited : positions});
    }
    const int64_t value_bytes = element_bytes(schedule_.layout->dtype);
    for (const ColumnBlock& stripe : table.stripes) {
      if (!stripe.is_local()) continue;
      const int64_t output_bytes = stripe.resident.columns * value_bytes;
      schedule_.lookups.push_back(
          {.stripe = &stripe,
           .feature = feature,
           .matrix = matrix,
           .output_offset_bytes = (slot.column + stripe.column_offset) * value_bytes,
           .output_bytes = output_bytes,
           .pooling = config.pooling,
           .uses_batch_weights = weighted,
           .counts_bad_ids = is_first && stripe.column_offset == 0,
           .position_weights = table.position_weights(output.feature),
           .id_cost_ns = id_cost_ns(stripe.resident),
           .row_cost_ns = row_cost_ns(output_bytes)});
    }
  }

 private:
  size_t feature_index(std::string_view name) {
    const auto [entry, is_new] = feature_indices_.try_emplace(name, schedule_.features.size());
    if (is_new) schedule_.features.push_back(name);
    return entry->second;
  }

  Schedule& schedule_;
  std::vector<bool> seen_;  // By output.
  std::unordered_map<std::string_view, size_t> feature_indices_;
};

}  // namespace

float id_cost_ns(const ResidentColumns& table) {
  return kIdNs + kIdNsPerRowByte * static_cast<float>(row_bytes(table.type, table.columns));
}

float row_cost_ns(int64_t output_bytes) {
  return kOutputRowNs + kOutputNsPerByte * static_cast<float>(output_bytes);
}

Schedule make_schedule(std::shared_ptr<const ResidentWeights> weights, OutputLayout layout) {
  Schedule schedule{std::move(weights), std::make_shared<const OutputLayout>(std::move(layout))};
  const std::vector<OutputMatrix>& matrices = schedule.layout->matrices;
  schedule.matrix_features.resize(matrices.size());
  ScheduleBuilder builder(schedule);
  for (size_t m = 0; m < matrices.size(); ++m) {
    for (const OutputSlot& slot : matrices[m].slots) builder.add(m, slot);
  }
  return schedule;
}

}  // namespace shardwright
