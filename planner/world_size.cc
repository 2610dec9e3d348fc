#include "shardwright/planner/world_size.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "shardwright/core/error.h"
#include "shardwright/core/limits.h"
#include "shardwright/planner/plan_result.h"
#include "shardwright/planner/solve.h"
#include "shardwright/planner/spilling.h"

namespace shardwright::planning {
namespace {

std::optional<Problem> problem_if_valid(const Model& model, const Topology& topology,
                                        const PlannerOptions& options) {
  try {
    return make_problem(model, topology, options);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInvalidInput) throw;
    return std::nullopt;
  }
}

Verdict verdict_for(const Model& model, const Topology& topology, const PlannerOptions& options) {
  const std::optional<Problem> problem = problem_if_valid(model, topology, options);
  if (!problem) return Verdict::kImpossible;
  const Outcome outcome = solve(*problem, options.effort, Goal::kAnyPlan);
  if (outcome.solution) return Verdict::kPlanned;
  if (may_spill(topology, options)) {
    return place_with_spill(model, topology, options, Goal::kAnyPlan) ? Verdict::kPlanned
                                                                      : Verdict::kNotFound;
  }
  return outcome.lower_bound_ms == kInfinity ? Verdict::kImpossible : Verdict::kNotFound;
}

int most_ranks(const Topology& topology) {
  const auto listed =
      static_cast<int>(std::min<size_t>(topology.memory_bytes.size(), kMaxWorldSize));
  return listed > 1 ? listed : kMaxWorldSize;
}

// The ranks that the rows alone would fill, with no buffers and no cuts. One too many if all would.
int ranks_for_rows(const Model& model, const Topology& topology, CostModelKind cost_model) {
  const Topology largest = with_world_size(topology, most_ranks(topology));
  const Topology in_place = complete_topology({.row_alignment = largest.resident_row_alignment()});
  const auto costs = make_cost_model(cost_model, in_place, model);
  int64_t left = 0;
  for (const TableRef table : list_tables(model)) {
    left = saturating_add(left, whole_cost(*table.config, ShardingType::kTableWise, *costs).bytes);
  }
  int ranks = 0;
  while (left > 0 && ranks < largest.world_size) left -= largest.capacity_bytes(ranks++);
  return left > 0 ? ranks + 1 : ranks;
}

int ranks_for_pins(const PlannerOptions& options) {
  if (!options.pinned) return 1;
  return topology_for_plan({}, {.tables = options.pinned->tables}).world_size;
}

}  // namespace

bool can_plan(const Model& model, const Topology& topology, const PlannerOptions& options) {
  return verdict_for(model, topology, options) == Verdict::kPlanned;
}

Topology with_world_size(Topology topology, int world_size) {
  topology.world_size = world_size;
  if (topology.memory_bytes.size() > 1) topology.memory_bytes.resize(world_size);
  return complete_topology(std::move(topology));
}

WorldSizes search_world_sizes(const Model& model, const Topology& topology,
                              const PlannerOptions& options, int least) {
  const int most = most_ranks(topology);
  int size = std::max(
      {least,
       may_spill(topology, options) ? 1 : ranks_for_rows(model, topology, options.cost_model),
       ranks_for_pins(options)});
  WorldSizes sizes{.proven_minimum = size, .first_tried = std::min(size, most)};
  const auto attempt = [&](int world_size) {
    const Verdict verdict = verdict_for(model, with_world_size(topology, world_size), options);
    if (verdict == Verdict::kPlanned) sizes.found = world_size;
    if (verdict == Verdict::kImpossible && world_size == sizes.proven_minimum)
      ++sizes.proven_minimum;
    return verdict == Verdict::kPlanned;
  };

  // A proof is quick, in proportion to the tables and ranks. A search that fails is not.
  constexpr int kMostFailedSearches = 3;
  const auto tables = static_cast<double>(list_tables(model).size());
  double proof_work = std::max(1e5, 4 * tables) * options.effort;
  for (; size <= most && proof_work > 0 && size - sizes.proven_minimum < kMostFailedSearches;
       ++size) {
    if (attempt(size)) return sizes;
    proof_work -= 100 + tables + size;
  }
  int failing = size - 1;
  for (int stride = 2; !sizes.found && failing < most; stride *= 2) {
    const int next = std::min(failing + stride, most);
    if (!attempt(next)) failing = next;
  }
  while (sizes.found && *sizes.found - failing > 1) {
    const int middle = std::midpoint(failing, *sizes.found);
    if (!attempt(middle)) failing = middle;
  }
  return sizes;
}

int fewest_ranks_within(const Model& model, const Topology& topology, const PlannerOptions& options,
                        const ShardingPlan& plan, double limit_ms) {
  const auto is_enough = [&](int ranks) {
    const std::optional<Problem> problem =
        problem_if_valid(model, with_world_size(topology, ranks), options);
    if (!problem) return false;
    const Outcome outcome =
        solve(*problem, options.effort / 4, Goal::kBestPlan, {limit_ms, limit_ms});
    return outcome.solution && outcome.solution->score_ms <= limit_ms;
  };
  int enough = topology_for_plan({}, {.tables = plan.tables}).world_size;
  const std::unique_ptr<CostModel> costs = make_cost_model(options.cost_model, topology, model);
  int too_few = ranks_for_rows(model, topology, options.cost_model) - 1;
  if (!costs->ranks_share_threads() && enough > 1) {
    double lookups_ms = 0;
    for (const TableRef table : list_tables(model))
      lookups_ms += whole_cost(*table.config, ShardingType::kTableWise, *costs).compute_ms;
    too_few = std::max(too_few, static_cast<int>(std::min<double>(lookups_ms / limit_ms, enough)));
  }
  // Each try takes time in proportion to the tables and ranks.
  int ranks = too_few + std::max(too_few / 10, 1);  // Often the estimate is all that it takes.
  for (int64_t tries = std::max<int64_t>(10'000 / (std::ssize(plan.tables) + enough), 1);
       tries > 0 && enough - too_few > std::max(enough / 10, 1); --tries) {
    (is_enough(ranks) ? enough : too_few) = ranks;
    ranks = std::midpoint(too_few, enough);
  }
  return enough;
}

}  // namespace shardwright::planning
