#include "shardwright/planner/report/phrases.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace shardwright {
namespace {

constexpr size_t kMostListed = 8;
constexpr size_t kMostBlamed = 3;

// "0, 2, 4-7".
std::string describe_ranks(const std::vector<Shard>& shards) {
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < shards.size(); first = ++last) {
    if (runs.size() == kMostListed) {
      runs.push_back(fmt::format("and {} more", shards.size() - first));
      break;
    }
    while (last + 1 < shards.size() && shards[last + 1].rank == shards[last].rank + 1) ++last;
    runs.push_back(first == last ? std::to_string(shards[first].rank)
                                 : fmt::format("{}-{}", shards[first].rank, shards[last].rank));
  }
  return fmt::format("{} {}", shards.size() == 1 ? "rank" : "ranks", fmt::join(runs, ", "));
}

std::string describe_shared_threads(const PlanBreakdown& plan) {
  std::vector<size_t> order(plan.tables.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t t) { return plan.tables[t].time_ms; });
  order.resize(std::min(order.size(), kMostBlamed));
  std::vector<std::string> blamed;
  blamed.reserve(order.size());
  for (const size_t t : order) {
    blamed.push_back(fmt::format("{} {}", in_quotes(plan.tables[t].name),
                                 format_share(plan.tables[t].time_ms, plan.score_ms)));
  }
  return fmt::format(
      "These ranks share one pool of threads, so the total work sets the time, not any one rank. "
      "The slowest tables: {}.",
      fmt::join(blamed, ", "));
}

}  // namespace

std::string format_time(double ms) {
  if (ms >= 1000) return fmt::format("{:.2f} s", ms / 1000);
  return ms >= 1 ? fmt::format("{:.4g} ms", ms) : fmt::format("{:.4g} us", ms * 1000);
}

std::string format_share(double part, double whole) {
  return fmt::format("{:.0f}%", whole > 0 ? 100 * part / whole : 0);
}

std::string describe_placement(const TablePlacement& placed) {
  const std::vector<Shard>& shards = placed.shards;
  const bool by_rows = placed.sharding_type == ShardingType::kRowWise;
  std::string cuts;
  if ((by_rows || placed.sharding_type == ShardingType::kColumnWise) && shards.size() > 1 &&
      shards.size() < kMostListed) {
    for (const Shard& shard : shards) {
      cuts += fmt::format("{}{}", cuts.empty() ? " " : "+", by_rows ? shard.rows : shard.columns);
    }
  }
  std::string text = fmt::format("{}{} on {}", placed.sharding_type, cuts, describe_ranks(shards));
  std::vector<Shard> spilled = shards;
  std::erase_if(spilled, [](const Shard& shard) { return !shard.storage.spills(); });
  if (spilled.empty()) return text;
  return fmt::format("{}, spilled to {}{}", text, spilled.front().storage.spill,
                     spilled.size() < shards.size() ? " from " + describe_ranks(spilled) : "");
}

std::string describe_cache(const TableBreakdown& table) {
  if (!table.placement.spills()) return "";
  const std::string cache =
      table.cache_bytes > 0 ? format_bytes(table.cache_bytes) + " of cache" : "a shared cache";
  return fmt::format("{}, {:.1f}% hits", cache, 100 * table.hit_rate);
}

std::string describe_spill(const PlanBreakdown& plan) {
  TableBreakdown all;
  int64_t tables = 0;
  double hits = 0;
  for (const TableBreakdown& table : plan.tables) {
    tables += table.placement.spills() ? 1 : 0;
    all.spilled_bytes = saturating_add(all.spilled_bytes, table.spilled_bytes);
    all.cache_bytes = saturating_add(all.cache_bytes, table.cache_bytes);
    all.cached_ids += table.cached_ids;
    hits += table.cached_ids * table.hit_rate;
  }
  if (tables == 0) return "";
  return fmt::format(
      "{} of {} lie {}, behind {} of row caches. Expected: {:.1f}% hits, and {:.0f} misses in each "
      "call.",
      format_bytes(all.spilled_bytes), counted(tables, "table"),
      plan.topology.compute_device == DeviceType::kCpu ? "on disk" : "in host memory",
      format_bytes(all.cache_bytes), all.cached_ids > 0 ? 100 * hits / all.cached_ids : 100,
      all.cached_ids - hits);
}

std::string describe_shard(const PlanBreakdown& plan, const ShardBreakdown& shard) {
  const TableBreakdown& table = plan.tables[shard.table];
  std::string part =
      table.placement.sharding_type == ShardingType::kReplicated ? "replica" : "whole";
  if (shard.rows == 0) {
    part = "no rows";
  } else if (shard.rows < table.rows) {
    part = fmt::format("rows {}-{}", shard.row_offset, shard.row_offset + shard.rows - 1);
  } else if (shard.columns < table.columns) {
    part =
        fmt::format("columns {}-{}", shard.column_offset, shard.column_offset + shard.columns - 1);
  }
  return fmt::format("{} ({})", in_quotes(table.name), part);
}

std::string describe_contents(const PlanBreakdown& plan) {
  std::map<ShardingType, int64_t> counts;
  int64_t bytes = 0;
  for (const TableBreakdown& table : plan.tables) {
    ++counts[table.placement.sharding_type];
    bytes = saturating_add(bytes, table.bytes);
  }
  std::vector<std::string> parts;
  parts.reserve(counts.size());
  for (const auto& [type, count] : counts) parts.push_back(fmt::format("{} {}", count, type));
  return fmt::format(
      "{} ({}) on {}: {}", counted(std::ssize(plan.tables), "table"), format_bytes(bytes),
      counted(std::ssize(plan.ranks), fmt::format("{} rank", plan.topology.compute_device)),
      fmt::join(parts, ", "));
}

std::string describe_score(const PlanBreakdown& plan) {
  const bool ours = plan.cost_model == CostModelKind::kInference;
  return fmt::format(
      "{} for a batch of {} ({}; cost model {}{})", format_time(plan.score_ms), plan.batch_size,
      plan.ranks_share_threads ? "all ranks' work on one thread" : "the slowest rank",
      plan.cost_model, ours ? fmt::format(", {} serving", plan.topology.serving) : "");
}

std::string describe_prediction(const PlanBreakdown& plan) {
  if (plan.predicted_ms == 0) return "";
  const bool waits = std::ranges::any_of(
      plan.ranks, [](const RankBreakdown& rank) { return rank.messages_ms + rank.traffic_ms > 0; });
  return fmt::format("{} for a call{}, by {} costs.", format_time(plan.predicted_ms),
                     waits ? " in which ranks wait for each other after each phase" : "",
                     plan.topology.costs == CostConstants{} ? "the default" : "the topology's");
}

std::string describe_bottleneck(const PlanBreakdown& plan) {
  if (plan.ranks_share_threads) return describe_shared_threads(plan);
  const RankBreakdown& rank = plan.ranks[plan.slowest_rank()];
  const double time_ms = rank.time_ms();
  double mean_ms = 0;
  for (const RankBreakdown& other : plan.ranks) mean_ms += other.time_ms();
  mean_ms /= static_cast<double>(plan.ranks.size());

  std::string text = fmt::format(
      "Rank {} is the slowest, {:.1f}% above the mean: lookups {}, traffic {}, messages {}.",
      plan.slowest_rank(), mean_ms > 0 ? std::max(100 * (time_ms / mean_ms - 1), 0.0) : 0,
      format_share(rank.lookup_ms, time_ms), format_share(rank.traffic_ms, time_ms),
      format_share(rank.messages_ms, time_ms));
  for (size_t s = 0; s < std::min(rank.shards.size(), kMostBlamed); ++s) {
    text += fmt::format("{} {} {}", s == 0 ? " Its slowest shards:" : ",",
                        describe_shard(plan, rank.shards[s]),
                        format_share(rank.shards[s].time_ms, time_ms));
  }
  if (rank.shards.empty()) return text;
  const bool one_shard_rules = rank.messages_ms + rank.shards.front().time_ms > mean_ms * 1.02;
  return text + (one_shard_rules ? ". The first alone takes longer than a mean rank, so only "
                                   "cutting it can even the ranks out."
                                 : ".");
}

std::string describe_memory(const PlanBreakdown& plan) {
  const RankBreakdown& rank = plan.ranks[plan.fullest_rank()];
  const std::string holds =
      fmt::format("Rank {} is the fullest, with {}", plan.fullest_rank(), format_bytes(rank.bytes));
  if (rank.capacity_bytes == kUnlimited)
    return holds + "; capacity is unlimited, since no memory was given.";
  return fmt::format(
      "{} of {} ({}).", holds, format_bytes(rank.capacity_bytes),
      format_share(static_cast<double>(rank.bytes), static_cast<double>(rank.capacity_bytes)));
}

}  // namespace shardwright
