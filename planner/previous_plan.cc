#include "shardwright/planner/previous_plan.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "shardwright/core/error.h"
#include "shardwright/core/limits.h"
#include "shardwright/core/shard_check.h"
#include "shardwright/core/ties.h"
#include "shardwright/core/wrapped_names.h"

namespace shardwright::planning {
namespace {

// The table may have had another size. Its stated shards tell which.
std::vector<Shard> shards_of(TableRef table, const TableSharding& entry, int world_size) {
  ShardCheck check = check_shards(*table.config, entry, world_size);
  if (!check.faults.empty() && !entry.shards.empty()) {
    TableConfig was{.data_type = table.config->data_type};
    for (const Block& block : entry.shards) {
      const auto end = [](int64_t offset, int64_t size, int64_t most) {
        return std::clamp<int64_t>(offset, 0, most) + std::clamp<int64_t>(size, 1, most);
      };
      if (block.rows > 0) {
        was.num_embeddings =
            std::max(was.num_embeddings, end(block.row_offset, block.rows, kMaxTableBytes));
      }
      was.embedding_dim =
          std::max(was.embedding_dim, end(block.column_offset, block.columns, kMaxEmbeddingDim));
    }
    check = check_shards(was, entry, world_size);
  }
  if (!check.faults.empty())
    refuse("the previous plan is invalid: {}: {}", table.label(), check.faults.front());
  return std::move(check.shards);
}

bool is_legal(const ColumnCuts& cuts, std::span<const Piece> pieces) {
  const auto is_odd = [&](const Piece& piece) { return piece.size % cuts.step != 0; };
  return std::ranges::min(pieces, {}, &Piece::size).size >= cuts.least &&
         std::ranges::count_if(pieces, is_odd) <= 1;
}

// What lay on a rank that is gone, and what the table has grown by, joins a neighbour.
Assignment keep_cut(const Problem& problem, const SearchSpace& space, TablePlacement previous) {
  const bool by_rows = previous.sharding_type != ShardingType::kColumnWise;
  const Cut cut = by_rows ? Cut::kRows : Cut::kColumns;
  const auto offset = by_rows ? &Block::row_offset : &Block::column_offset;
  const auto size = by_rows ? &Block::rows : &Block::columns;
  std::ranges::stable_sort(previous.shards, {}, offset);
  std::map<int, int64_t> sizes;
  int64_t covered = 0;
  int last_rank = -1;
  for (const Shard& shard : previous.shards) {
    const int64_t end = std::min(shard.*offset + shard.*size, extent(space, cut));
    if (end <= covered ||
        !std::ranges::binary_search(problem.rank_sets[space.rank_set], shard.rank))
      continue;
    sizes[last_rank = shard.rank] += end - std::exchange(covered, end);
  }
  if (sizes.empty() || !space.whole) return {};
  if (sizes.size() == 1) return {Cut::kWhole, {{last_rank, 1}}};
  sizes[last_rank] += extent(space, cut) - covered;
  Assignment kept{cut};
  for (const auto& [rank, amount] : sizes) kept.pieces.push_back({rank, amount});
  const bool allowed =
      by_rows ? space.rows.has_value() : space.columns && is_legal(*space.columns, kept.pieces);
  return allowed ? kept : Assignment{};
}

Assignment keep(const Problem& problem, const SearchSpace& space, const TablePlacement& previous) {
  const bool was_spread =
      previous.shards.size() > 1 && space.spread && space.spread->type == previous.sharding_type;
  return was_spread ? Assignment{Cut::kSpread} : keep_cut(problem, space, previous);
}

}  // namespace

Placement match_previous(const Model& model, const ShardingPlan& previous) {
  std::vector<std::string> planned;
  std::map<std::pair<std::string_view, std::string_view>, const TableSharding*> entries;
  for (const TableSharding& entry : previous.tables) {
    if (planned.empty() || planned.back() != entry.module_path)
      planned.push_back(entry.module_path);
  }
  const auto paths = match_wrapped_names(planned, module_paths(model));
  for (const TableSharding& entry : previous.tables) {
    const auto path = paths.find(entry.module_path);
    entries[{path == paths.end() ? entry.module_path : path->second, entry.table}] = &entry;
  }
  const int world_size = topology_for_plan({}, previous).world_size;
  Placement placement;
  int64_t shards = 0;
  for (const TableRef table : list_tables(model)) {
    TablePlacement& placed = placement.emplace_back();
    const auto entry = entries.find({table.module->path, table.config->name});
    if (entry == entries.end()) continue;
    placed = {entry->second->sharding_type, shards_of(table, *entry->second, world_size)};
    shards += std::ssize(placed.shards);
    if (shards > kMaxShards) refuse("the previous plan is over the limit of {} shards", kMaxShards);
  }
  if (shards == 0) refuse("the previous plan has none of the model's tables");
  return placement;
}

// Changing a shard at all counts as much as moving 2% of an average table.
Stability::Stability(const Problem& problem, const Placement& previous)
    : problem_(problem), shard_bytes_(0.02 * mean_item_bytes(problem)) {
  for (const Item& item : problem.items) {
    const size_t t = item.tables.front();
    const TableConfig& table = *problem.tables[t].config;
    const auto share = [](int64_t size, int64_t whole) {
      return std::min(static_cast<double>(size) / static_cast<double>(whole), 1.0);
    };
    std::vector<Holding>& held = holdings_.emplace_back();
    for (const Shard& shard : previous[t].shards) {
      held.push_back(
          {shard.rank, share(shard.rows, table.rows()), share(shard.columns, table.embedding_dim)});
    }
    std::ranges::sort(held, {}, &Holding::rank);
    kept_.push_back(keep(problem, problem.spaces[item.space], previous[t]));
  }
}

// It takes a shard to overlap what its rank held as far as their sizes allow.
double Stability::price(int item, Cut cut, Piece piece, double bytes) const {
  const SearchSpace& space = problem_.space_of(item);
  double rows = 1;
  double columns = 1;
  if (cut != Cut::kSpread) {
    (cut == Cut::kRows ? rows : columns) =
        static_cast<double>(piece.size) / static_cast<double>(extent(space, cut));
  } else if (space.spread->type == ShardingType::kRowWise) {
    rows = 1.0 / problem_.world_size();
  }
  double kept = 0;
  for (const Holding& held :
       std::ranges::equal_range(holdings_[item], piece.rank, {}, &Holding::rank))
    kept += std::min(held.rows / rows, 1.0) * std::min(held.columns / columns, 1.0);
  return kept >= 1 ? 0 : bytes * (1 - kept) + shard_bytes_;
}

const Assignment* Stability::ideal(int item) const {
  return kept_[item].is_placed() ? &kept_[item] : nullptr;
}

// Ranks that held a part keep their order. Each other shard goes where it brings the next of those
// nearer to its old offset.
void follow_previous(const TablePlacement& previous, TablePlacement& placed) {
  const bool by_rows = placed.sharding_type == ShardingType::kRowWise;
  if (previous.sharding_type != placed.sharding_type ||
      (!by_rows && placed.sharding_type != ShardingType::kColumnWise))
    return;
  const auto offset = by_rows ? &Block::row_offset : &Block::column_offset;
  const auto size = by_rows ? &Block::rows : &Block::columns;
  std::map<int, Shard> held;
  for (const Shard& shard : previous.shards) held.try_emplace(shard.rank, shard);
  std::vector<Shard> known;
  std::vector<Shard> others;
  for (const Shard& shard : placed.shards)
    (held.contains(shard.rank) ? known : others).push_back(shard);
  std::ranges::stable_sort(known, {}, [&](const Shard& shard) { return held[shard.rank].*offset; });

  placed.shards.clear();
  int64_t next = 0;
  const auto append = [&](Shard shard) {
    shard.*offset = std::exchange(next, next + shard.*size);
    placed.shards.push_back(shard);
  };
  for (const Shard& shard : known) {
    const Shard& was = held[shard.rank];
    const int64_t centred = was.*offset + (was.*size - shard.*size) / 2;
    while (!others.empty()) {
      const auto miss = [&](const Shard& other) { return std::abs(next + other.*size - centred); };
      const auto nearest = std::ranges::min_element(others, {}, miss);
      if (miss(*nearest) >= std::abs(next - centred)) break;
      append(*nearest);
      others.erase(nearest);
    }
    append(shard);
  }
  for (const Shard& shard : others) append(shard);
}

Movement measure_movement(const CostModel& costs, const Model& model, const Placement& previous,
                          const Placement& placement) {
  const std::vector<TableRef> tables = list_tables(model);
  const std::vector<bool> shares = shares_rows(model, placement);
  Movement movement;
  for (size_t t = 0; t < tables.size(); ++t) {
    if (previous[t].shards.empty()) continue;
    ShardCost total;
    for (const ShardCost& cost : shard_costs(costs, *tables[t].config, placement[t], shares[t]))
      total += cost;
    const int64_t loaded = loaded_bytes(previous[t], placement[t], total.bytes);
    movement.bytes = saturating_add(movement.bytes, loaded);
    movement.kept_bytes = saturating_add(movement.kept_bytes, total.bytes - loaded);
    movement.tables += loaded > 0 ? 1 : 0;
  }
  return movement;
}

}  // namespace shardwright::planning
