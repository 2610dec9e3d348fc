#include "shardwright/tests/planner/brute_force.h"

#include <algorithm>
#include <array>
#include <limits>
#include <vector>

#include "shardwright/core/plan_check.h"
#include "shardwright/planner/compatibility.h"
#include "shardwright/planner/cost_model.h"

namespace shardwright {
namespace {

using enum ShardingType;

bool uses_torchrec_costs(const TestProblem& problem) {
  return problem.options.cost_model == CostModelKind::kTorchRec;
}

bool must_suit_torchrec(const TestProblem& problem) {
  return uses_torchrec_costs(problem) || problem.options.torchrec_compatible;
}

// Every way to give each rank from `rank` on one piece, or none, of what `so_far` leaves.
void list_cuts(const TestProblem& problem, const TableConfig& table, int rank,
               TablePlacement so_far, std::vector<TablePlacement>& found) {
  const bool by_rows = so_far.sharding_type == kRowWise;
  int64_t done = 0;
  for (const Shard& shard : so_far.shards) done += by_rows ? shard.rows : shard.columns;
  const int64_t extent = by_rows ? table.rows() : table.embedding_dim;
  if (done == extent) return found.push_back(so_far);
  if (rank == problem.topology.world_size) return;
  list_cuts(problem, table, rank + 1, so_far, found);
  so_far.shards.emplace_back();
  for (int64_t size = 1; done + size <= extent; ++size) {
    const bool too_narrow = size < table.constraints.min_partition.value_or(32) && size < extent;
    if (!by_rows && (too_narrow || (uses_torchrec_costs(problem) && size % 4 != 0))) continue;
    so_far.shards.back() = {
        by_rows ? Block{done, 0, size, table.embedding_dim} : Block{0, done, table.rows(), size},
        rank};
    list_cuts(problem, table, rank + 1, so_far, found);
  }
}

std::vector<TablePlacement> list_options(const TestProblem& problem, const TableConfig& table,
                                         int ranks_in_use) {
  std::vector<TablePlacement> options;
  std::vector<int> all;
  std::vector<int> allowed;
  for (int rank = 0; rank < problem.topology.world_size; ++rank) {
    options.push_back({kTableWise, even_shards(table, kTableWise, std::vector{rank})});
    all.push_back(rank);
    if (table.constraints.allows_rank(rank)) allowed.push_back(rank);
  }
  if (problem.options.pinned && problem.options.pinned->tables[0].table == table.name) {
    return {options[problem.options.pinned->tables[0].ranks[0]]};
  }
  if (!table.constraints.colocate) {
    list_cuts(problem, table, 0, {kColumnWise}, options);
    if (must_suit_torchrec(problem)) {
      options.push_back({kRowWise, even_shards(table, kRowWise, all)});
    } else {
      list_cuts(problem, table, 0, {kRowWise}, options);
    }
    // A table may leave replicas off idle ranks only if it need not be replicated.
    const bool may_lie_whole =
        std::ranges::any_of(std::array{kTableWise, kColumnWise, kRowWise}, [&](ShardingType type) {
          return table.constraints.allows(type) &&
                 !(type == kColumnWise &&
                   table.embedding_dim < table.constraints.min_partition.value_or(1));
        });
    if (may_lie_whole) std::erase_if(allowed, [&](int rank) { return rank >= ranks_in_use; });
    if (!allowed.empty())
      options.push_back({kReplicated, even_shards(table, kReplicated, allowed)});
  }
  const Model alone = model_of({table}, problem.model.batch_size);
  Topology unlimited = problem.topology;
  unlimited.memory_bytes.clear();
  std::erase_if(options, [&](const TablePlacement& option) {
    return !check_plan(alone, unlimited, to_plan(alone, unlimited, {option})).violations.empty() ||
           (must_suit_torchrec(problem) && !torchrec_objection(table, option, unlimited).empty());
  });
  return options;
}

struct Option {
  std::vector<RankEstimate> added;
  int group_rank = -1;  // Where it puts the colocate group, if it is in it.
};

struct Enumeration {
  const Topology& topology;
  bool sums_ranks;
  std::vector<std::vector<Option>> options;
  std::vector<std::vector<RankEstimate>> loads;  // Before each table, and after the last.

  double best_from(size_t table, int group_rank) {
    double best = std::numeric_limits<double>::infinity();
    double score = 0;
    for (int rank = 0; rank < topology.world_size; ++rank) {
      const RankEstimate& load = loads[table][rank];
      if (load.bytes > topology.capacity_bytes(rank)) return best;
      score = sums_ranks ? score + load.time_ms : std::max(score, load.time_ms);
    }
    if (table == options.size()) return score;
    for (const Option& option : options[table]) {
      if (group_rank >= 0 && option.group_rank >= 0 && option.group_rank != group_rank) continue;
      for (int rank = 0; rank < topology.world_size; ++rank) {
        loads[table + 1][rank] = {loads[table][rank].time_ms + option.added[rank].time_ms,
                                  loads[table][rank].bytes + option.added[rank].bytes};
      }
      best = std::min(best, best_from(table + 1, std::max(group_rank, option.group_rank)));
    }
    return best;
  }
};

std::optional<double> best_score_on(const TestProblem& problem, int ranks_in_use,
                                    double most_plans) {
  const int world_size = problem.topology.world_size;
  const auto costs =
      make_cost_model(problem.options.cost_model, problem.topology, problem.model, ranks_in_use);
  Enumeration all{problem.topology, costs->ranks_share_threads()};
  double plans = 1;
  for (const TableConfig& table : problem.model.modules[0].tables) {
    std::vector<Option>& options = all.options.emplace_back();
    for (const TablePlacement& placed : list_options(problem, table, ranks_in_use)) {
      if (std::ranges::max(placed.shards, {}, &Shard::rank).rank >= ranks_in_use) continue;
      Option& option = options.emplace_back(std::vector<RankEstimate>(world_size));
      if (table.constraints.colocate) option.group_rank = placed.shards[0].rank;
      const std::vector<ShardCost> each = shard_costs(*costs, table, placed);
      for (size_t s = 0; s < each.size(); ++s) {
        const int rank = placed.shards[s].rank;
        option.added[rank] = {
            each[s].compute_ms + each[s].traffic_bytes * costs->rank_cost(rank).ms_per_traffic_byte,
            each[s].bytes};
      }
    }
    plans *= static_cast<double>(options.size());
    if (plans > most_plans) return std::nullopt;
  }
  all.loads.assign(all.options.size() + 1, std::vector<RankEstimate>(world_size));
  for (int rank = 0; rank < world_size; ++rank)
    all.loads[0][rank].time_ms = costs->rank_cost(rank).messages_ms;
  return all.best_from(0, -1);
}

}  // namespace

std::optional<double> best_score_by_brute_force(const TestProblem& problem, double most_plans,
                                                bool may_leave_ranks_idle) {
  std::optional<double> best = best_score_on(problem, problem.topology.world_size, most_plans);
  if (!best || !may_leave_ranks_idle) return best;
  for (const int count : priced_rank_counts(problem.options.cost_model, problem.topology)) {
    if (count < problem.topology.world_size)
      best = std::min(best, best_score_on(problem, count, std::numeric_limits<double>::infinity()));
  }
  return best;
}

}  // namespace shardwright
