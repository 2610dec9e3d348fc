#include "shardwright/planner/search_space.h"

#include <algorithm>
#include <numeric>

#include <fmt/format.h>

#include "shardwright/planner/compatibility.h"

namespace shardwright::planning {
namespace {

using enum ShardingType;

int64_t column_multiple(const TableConfig& table, const SearchRules& rules) {
  if (!rules.torchrec_compatible) return rules.column_multiple;
  return std::lcm(rules.column_multiple, torchrec_column_multiple(table.type()));
}

bool may_use(const TableConfig& table, ShardingType type, const SearchRules& rules) {
  return table.constraints.allows(type) && why_not(table, type, rules).empty();
}

void keep_least(std::optional<ShardCost>& least, ShardCost first, const ShardCost& second) {
  first += second;
  if (!least) least = first;
  least->compute_ms = std::min(least->compute_ms, first.compute_ms);
  least->traffic_bytes = std::min(least->traffic_bytes, first.traffic_bytes);
  least->bytes = std::min(least->bytes, first.bytes);
}

// Empty if the columns cannot be cut at all.
std::optional<ShardCost> least_total(const ColumnCuts& cuts, int64_t dim) {
  const int64_t steps = dim / cuts.step;
  const int64_t fewest = ceil_div(cuts.least, cuts.step);
  std::vector<std::optional<ShardCost>> covering(steps + 1);  // By steps covered.
  covering[0].emplace();
  std::optional<ShardCost> total;
  for (int64_t n = fewest; dim - n * cuts.step >= cuts.least; ++n) {
    for (int64_t last = fewest; last <= n; ++last) {
      if (covering[n - last]) keep_least(covering[n], *covering[n - last], cuts.by_width[2 * last]);
    }
    keep_least(total, *covering[n], cuts.cost(dim - n * cuts.step));
  }
  return total;
}

std::optional<ColumnCuts> column_cuts(const TableConfig& table, const SearchRules& rules,
                                      const CostModel& costs) {
  const int64_t dim = table.embedding_dim;
  ColumnCuts cuts{.step = column_multiple(table, rules),
                  .least = table.constraints.min_partition.value_or(kDefaultMinPartition)};
  if (dim < 2 * cuts.least) return std::nullopt;
  while (dim / cuts.step > rules.most_widths) cuts.step *= 2;
  cuts.by_width.resize(cuts.index(dim) + 1);
  std::optional<ShardCost> pro_rata;
  const auto price = [&](int64_t width) {
    if (width < cuts.least || width > dim - cuts.least) return;
    const ShardCost cost = cuts.by_width[cuts.index(width)] =
        costs.shard_cost(table, kColumnWise, {.rows = table.rows(), .columns = width});
    const double scale = static_cast<double>(dim) / static_cast<double>(width);
    keep_least(pro_rata, {},
               {cost.compute_ms * scale, cost.traffic_bytes * scale,
                saturating_mul(cost.bytes / width, dim)});
  };
  for (int64_t width = 0; width < dim; width += cuts.step) {
    price(width);
    if (dim % cuts.step != 0) price(width + dim % cuts.step);
  }
  const std::optional<ShardCost> total = least_total(cuts, dim);
  if (!total) return std::nullopt;
  cuts.least_total = *total;
  cuts.least_pro_rata = *pro_rata;
  return cuts;
}

ShardCost row_shard_cost(const TableConfig& table, int64_t rows, const CostModel& costs) {
  return costs.shard_cost(table, kRowWise, {.rows = rows, .columns = table.embedding_dim});
}

// Reads the line off its two ends.
RowCuts row_cuts(const TableConfig& table, const CostModel& costs) {
  const ShardCost low = row_shard_cost(table, 1, costs);
  const ShardCost high = row_shard_cost(table, table.rows() - 1, costs);
  const auto rows = static_cast<double>(table.rows());
  const double span = std::max(rows - 2, 1.0);
  const double row_ms = (high.compute_ms - low.compute_ms) / span;
  const double row_traffic_bytes = (high.traffic_bytes - low.traffic_bytes) / span;
  const int64_t overhead_bytes = costs.row_shard_overhead_bytes(table);
  const int64_t whole_bytes = row_shard_cost(table, table.rows(), costs).bytes;
  const int64_t rows_bytes = std::max<int64_t>(whole_bytes - overhead_bytes, 0);
  return {{low.compute_ms - row_ms, low.traffic_bytes - row_traffic_bytes, overhead_bytes},
          {row_ms * rows, row_traffic_bytes * rows, rows_bytes},
          std::clamp<int64_t>(low.bytes - overhead_bytes, 0, rows_bytes)};
}

// Empty if rows would land on a rank that the table may not use.
std::optional<Spread> even_row_split(const TableConfig& table, std::span<const int> allowed,
                                     int world_size, const CostModel& costs) {
  const int64_t height = ceil_div(table.rows(), world_size);
  const auto full = static_cast<int>(table.rows() / height);
  const auto used = static_cast<int>(ceil_div(table.rows(), height));
  if (std::ssize(allowed) < used || allowed[used - 1] != used - 1) return std::nullopt;
  Spread spread{.type = kRowWise, .rank_set = 0};
  const auto add_run = [&](int begin, int end, int64_t rows) {
    if (begin < end) spread.runs.push_back({begin, end, row_shard_cost(table, rows, costs)});
  };
  add_run(0, full, height);
  add_run(full, used, table.rows() % height);
  add_run(used, world_size, 0);
  return spread;
}

Spread replicas(const TableConfig& table, int rank_set, std::span<const int> ranks,
                const CostModel& costs) {
  const Replicas all{static_cast<int>(ranks.size()), ranks.front() == 0};
  Spread spread{kReplicated, rank_set, {{0, 1, costs.replica_cost(table, all, ranks[0])}}};
  if (all.count > 1)
    spread.runs.push_back({1, all.count, costs.replica_cost(table, all, ranks[1])});
  spread.only_rank_0_serves =
      spread.runs.front().cost.compute_ms > 0 && spread.runs.back().cost.compute_ms == 0;
  return spread;
}

}  // namespace

std::string why_not(const TableConfig& table, ShardingType type, const SearchRules& rules) {
  if (!table.constraints.allows(type)) return "its constraint sharding_types leaves that out";
  if (rules.torchrec_compatible) {
    const std::string_view objection = torchrec_objection(table, type, rules.device);
    if (!objection.empty()) return std::string(objection);
  }
  if (type != kColumnWise) return {};
  const int64_t dim = table.embedding_dim;
  if (dim < table.constraints.min_partition.value_or(1)) {
    return fmt::format("it has {}, but its constraint min_partition is {}", counted(dim, "column"),
                       *table.constraints.min_partition);
  }
  if (dim % column_multiple(table, rules) != 0) {
    return fmt::format("it has {}, but TorchRec needs a multiple of {}", counted(dim, "column"),
                       column_multiple(table, rules));
  }
  return {};
}

std::optional<ShardingType> whole_type(const TableConfig& table, const SearchRules& rules) {
  for (const ShardingType type : {kTableWise, kColumnWise, kRowWise, kReplicated}) {
    if (type == kRowWise && rules.torchrec_compatible && rules.world_size > 1) continue;
    if (type == kReplicated && !table.constraints.colocate) continue;
    if (may_use(table, type, rules)) return type;
  }
  return std::nullopt;
}

ShardCost whole_cost(const TableConfig& table, ShardingType type, const CostModel& costs) {
  if (type == kReplicated) return costs.replica_cost(table, {}, 0);
  return costs.shard_cost(table, type, whole_block(table));
}

SearchSpace make_search_space(const TableConfig& table, int rank_set, std::span<const int> ranks,
                              const SearchRules& rules, const CostModel& costs) {
  SearchSpace space{.table = &table, .rank_set = rank_set};
  if (ranks.empty()) return space;
  if (const auto type = whole_type(table, rules)) space.whole = whole_cost(table, *type, costs);
  if (ranks.size() > 1 && may_use(table, kColumnWise, rules)) {
    space.columns = column_cuts(table, rules, costs);
  }
  if (may_use(table, kRowWise, rules)) {
    if (rules.torchrec_compatible) {
      if (!rules.has_idle_ranks)
        space.spread = even_row_split(table, ranks, rules.world_size, costs);
    } else if (ranks.size() > 1 && table.rows() > 1) {
      space.rows = row_cuts(table, costs);
    }
  }
  // A table that must be replicated goes to all its allowed ranks, so none of those is idle.
  const std::optional<std::vector<int>>& allowed = table.constraints.ranks;
  const bool misses_ranks =
      rules.has_idle_ranks && (!allowed || std::ranges::max(*allowed) > ranks.back());
  if (may_use(table, kReplicated, rules) && (space.whole || !misses_ranks))
    space.spread = replicas(table, rank_set, ranks, costs);
  return space;
}

}  // namespace shardwright::planning
