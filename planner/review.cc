#include "shardwright/planner/review.h"

#include <utility>

#include <fmt/format.h>

#include "shardwright/core/footprint.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/core/ties.h"
#include "shardwright/planner/compatibility.h"
#include "shardwright/planner/cost_model.h"

namespace shardwright {
namespace {

void check_compatibility(const Model& model, const Topology& topology, PlanReview& review) {
  const std::vector<TableRef> tables = list_tables(model);
  for (size_t t = 0; t < tables.size(); ++t) {
    if (review.placement[t].shards.empty()) continue;
    const std::string objection =
        torchrec_objection(*tables[t].config, review.placement[t], topology);
    if (!objection.empty()) review.violations.push_back(tables[t].label() + ": " + objection);
  }
}

void check_torchrec_bytes(const Topology& topology, PlanReview& review) {
  for (int rank = 0; rank < topology.world_size; ++rank) {
    const int64_t needed = review.estimate.ranks[rank].bytes;
    const int64_t capacity = topology.capacity_bytes(rank);
    if (needed <= capacity) continue;
    review.violations.push_back(fmt::format(
        "rank {} needs {} by TorchRec's count, but has {} after reserves: {} bytes too few", rank,
        format_bytes(needed), format_bytes(capacity), needed - capacity));
  }
}

void warn_of_real_bytes(const Model& model, const Topology& topology, PlanReview& review) {
  const std::vector<Footprint> real = rank_footprints(model, topology, review.placement);
  const auto excess = [&](int rank) {
    return real[rank].total_bytes() - topology.capacity_bytes(rank);
  };
  int overfull = 0;
  int worst = 0;
  for (int rank = 0; rank < topology.world_size; ++rank) {
    overfull += excess(rank) > 0 ? 1 : 0;
    if (excess(rank) > excess(worst)) worst = rank;
  }
  if (overfull == 0) return;
  review.warnings.push_back(fmt::format(
      "the real bytes, with padding and buffers, would not fit on {}: rank {} needs {} and has {}. "
      "TorchRec's count leaves those out; the cost model 'inference' does not",
      counted(overfull, "rank"), worst, format_bytes(real[worst].total_bytes()),
      format_bytes(topology.capacity_bytes(worst))));
}

}  // namespace

PlanReview review_plan(const Model& model, const Topology& topology, const ShardingPlan& plan,
                       const PlannerOptions& options) {
  const bool torchrec_costs = options.cost_model == CostModelKind::kTorchRec;
  Topology checked = topology;
  if (torchrec_costs) checked.memory_bytes.clear();
  PlanCheck check = check_plan(model, checked, plan);
  PlanReview review{.violations = std::move(check.violations),
                    .placement = std::move(check.placement)};
  if (options.needs_torchrec_plan()) check_compatibility(model, topology, review);
  for (TablePlacement& placed : review.placement) {
    // That is a violation by now, and TorchRec has no formula for it.
    if (torchrec_costs && placed.sharding_type == ShardingType::kReplicated) placed.shards.clear();
  }
  review.estimate = score_placement(options.cost_model, topology, model, review.placement).estimate;
  if (torchrec_costs) {
    check_torchrec_bytes(topology, review);
    warn_of_real_bytes(model, topology, review);
  } else if (!options.torchrec_compatible) {
    review.warnings = warn_of_ties_apart(model, review.placement);
  }
  if (options.cost_model == CostModelKind::kInference && topology.serving == Serving::kLocal &&
      topology.host_count() > 1) {
    review.warnings.push_back(fmt::format(
        "the ranks are on {} hosts, which one process cannot span, so the links between hosts are "
        "priced for a single caller; state serving as per_rank, front_end or same_batch",
        topology.host_count()));
  }
  return review;
}

}  // namespace shardwright
