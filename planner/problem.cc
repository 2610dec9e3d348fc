#include "shardwright/planner/problem.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <numeric>
#include <string_view>
#include <tuple>

#include "shardwright/core/error.h"
#include "shardwright/core/id_index.h"
#include "shardwright/core/limits.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/planner/compatibility.h"

namespace shardwright::planning {
namespace {

// Pricing every cut of a table is quadratic in its number of widths. These keep that within about a
// second and 50 MB for any model.
constexpr int64_t kMostWidthsPerTable = 256;
constexpr int64_t kFewestWidthsPerTable = 4;
constexpr int64_t kMostWidthsInAll = int64_t{1} << 20;

// All that a search space depends on but the ranks, so that alike tables can share one.
auto space_key(const TableConfig& table) {
  const auto allows = [&](ShardingType type) { return table.constraints.allows(type); };
  using enum ShardingType;
  return std::tuple_cat(
      std::tie(table.num_embeddings, table.embedding_dim, table.pooling_factors, table.pooling,
               table.is_weighted, table.num_embeddings_post_pruning, table.batch_sizes,
               table.max_feature_lengths, table.constraints.min_partition, table.zipf_exponent),
      std::tuple(table.type(), allows(kTableWise), allows(kColumnWise), allows(kRowWise),
                 allows(kReplicated), id_index_bytes(table),
                 table.id_map ? raw_id_space(table).id_count : 0));
}

struct SpaceOrder {
  const CachedShares* shares;

  double share_of(const SearchSpace& space) const {
    const auto found = shares->find(space.table);
    return found == shares->end() ? -1 : found->second;
  }

  bool operator()(const SearchSpace& a, const SearchSpace& b) const {
    if (a.rank_set != b.rank_set) return a.rank_set < b.rank_set;
    if (share_of(a) != share_of(b)) return share_of(a) < share_of(b);
    return space_key(*a.table) < space_key(*b.table);
  }
};

// The plan's own world size does not bind, so that a deployment can grow around its tables.
Placement place_pinned(const Model& model, Topology topology, ShardingPlan pinned,
                       bool torchrec_compatible) {
  topology.memory_bytes.clear();
  topology.host_memory_bytes.reset();
  pinned.world_size = 0;
  Placement placement = place_plan(model, topology, pinned, PlanScope::kSomeTables);
  const std::vector<TableRef> tables = list_tables(model);
  for (size_t t = 0; torchrec_compatible && t < tables.size(); ++t) {
    const std::string objection = torchrec_objection(*tables[t].config, placement[t], topology);
    if (!objection.empty()) refuse("{} cannot stay as pinned: {}", tables[t].label(), objection);
  }
  return placement;
}

std::vector<Rank> make_ranks(const Problem& problem, const Topology& topology, int count) {
  std::vector<Rank> ranks;
  ranks.reserve(count);
  for (int rank = 0; rank < count; ++rank) {
    const int64_t capacity = topology.capacity_bytes(rank);
    const ShardCost& pinned = problem.pinned_costs[rank];
    const auto [messages_ms, ms_per_byte] = problem.costs->rank_cost(rank);
    ranks.push_back(
        {messages_ms + pinned.compute_ms + pinned.traffic_bytes * ms_per_byte, ms_per_byte,
         capacity == kUnlimited ? kInfinity : static_cast<double>(capacity - pinned.bytes)});
  }
  return ranks;
}

// Turns tables into items, sharing search spaces and rank sets between them.
class ItemMaker {
 public:
  explicit ItemMaker(Problem& problem) : problem_(problem) {
    std::vector<int> all(problem.ranks.size());
    std::iota(all.begin(), all.end(), 0);
    intern(std::move(all));
  }

  void run(const CachedShares& shares) {
    std::map<std::string_view, std::vector<size_t>> groups;
    std::map<SearchSpace, int, SpaceOrder> known(SpaceOrder{&shares});
    for (size_t t = 0; t < problem_.tables.size(); ++t) {
      const TableConfig& table = *problem_.tables[t].config;
      if (table.constraints.colocate) {
        groups[*table.constraints.colocate].push_back(t);
      } else if (problem_.pinned[t].shards.empty()) {
        const SearchSpace blank{.table = &table, .rank_set = restrict(0, table.constraints.ranks)};
        const auto [found, is_new] = known.try_emplace(blank, problem_.spaces.size());
        if (is_new) problem_.spaces.push_back(blank);
        problem_.items.push_back({found->second, {t}});
      }
    }
    problem_.rules.most_widths =
        std::clamp(kMostWidthsInAll / std::max<int64_t>(std::ssize(known), 1),
                   kFewestWidthsPerTable, kMostWidthsPerTable);
    for (SearchSpace& space : problem_.spaces) {
      space = make_search_space(*space.table, space.rank_set, problem_.rank_sets[space.rank_set],
                                problem_.rules, *problem_.costs);
    }
    for (const auto& [name, members] : groups) add_group(members);
  }

 private:
  int intern(std::vector<int> ranks) {
    const auto [found, is_new] = sets_.try_emplace(ranks, problem_.rank_sets.size());
    if (is_new) problem_.rank_sets.push_back(std::move(ranks));
    return found->second;
  }

  int restrict(int rank_set, std::optional<std::vector<int>> allowed) {
    if (!allowed) return rank_set;
    std::ranges::sort(*allowed);
    std::vector<int> both;
    std::ranges::set_intersection(problem_.rank_sets[rank_set], *allowed, std::back_inserter(both));
    return intern(std::move(both));
  }

  void add_group(const std::vector<size_t>& members) {
    Item item{static_cast<int>(problem_.spaces.size())};
    SearchSpace space{.whole = ShardCost{}};
    bool can_lie_whole = true;
    for (const size_t t : members) {
      const TableConfig& table = *problem_.tables[t].config;
      space.rank_set = restrict(space.rank_set, table.constraints.ranks);
      for (const Shard& shard : problem_.pinned[t].shards) {
        if (shard.rows > 0) space.rank_set = restrict(space.rank_set, std::vector{shard.rank});
      }
      if (!problem_.pinned[t].shards.empty()) continue;
      item.tables.push_back(t);
      space.table = &table;
      const std::optional<ShardingType> type = whole_type(table, problem_.rules);
      can_lie_whole = can_lie_whole && type;
      if (type) *space.whole += whole_cost(table, *type, *problem_.costs);
    }
    if (item.tables.empty()) return;
    if (!can_lie_whole || problem_.rank_sets[space.rank_set].empty()) space.whole.reset();
    problem_.spaces.push_back(std::move(space));
    problem_.items.push_back(std::move(item));
  }

  Problem& problem_;
  std::map<std::vector<int>, int> sets_;
};

void check_shard_count(const Problem& problem) {
  int64_t shards = 0;
  for (const TablePlacement& placed : problem.pinned) shards += std::ssize(placed.shards);
  for (const Item& item : problem.items) {
    const SearchSpace& space = problem.spaces[item.space];
    shards +=
        !space.whole && space.spread ? problem.shard_count(*space.spread) : std::ssize(item.tables);
  }
  if (shards <= kMaxShards) return;
  refuse("the constraints force {} shards on {} ranks, but the limit for a plan is {}", shards,
         problem.world_size(), kMaxShards);
}

TablePlacement place_table(const Problem& problem, const TableConfig& table,
                           const SearchSpace& space, Assignment assignment) {
  if (assignment.cut == Cut::kSpread) {
    const Spread& spread = *space.spread;
    return {spread.type, even_shards(table, spread.type, problem.rank_sets[spread.rank_set])};
  }
  Block block = whole_block(table);
  if (assignment.pieces.size() == 1) {
    return {*whole_type(table, problem.rules), {{block, assignment.pieces[0].rank}}};
  }
  const bool by_rows = assignment.cut == Cut::kRows;
  TablePlacement placed{by_rows ? ShardingType::kRowWise : ShardingType::kColumnWise};
  std::ranges::sort(assignment.pieces, {}, &Piece::rank);
  for (const Piece& piece : assignment.pieces) {
    (by_rows ? block.rows : block.columns) = piece.size;
    placed.shards.push_back({block, piece.rank});
    (by_rows ? block.row_offset : block.column_offset) += piece.size;
  }
  return placed;
}

}  // namespace

ShardCost Problem::piece_cost(const SearchSpace& space, Cut cut, int64_t size) const {
  if (size == 0) return {};
  if (size == extent(space, cut)) return *space.whole;
  if (cut == Cut::kColumns) return space.columns->cost(size);
  return costs->shard_cost(*space.table, ShardingType::kRowWise,
                           {.rows = size, .columns = space.table->embedding_dim});
}

int64_t Problem::most_rows(const SearchSpace& space, double bytes) const {
  const auto fits = [&](int64_t rows) {
    return static_cast<double>(piece_cost(space, Cut::kRows, rows).bytes) <= bytes;
  };
  int64_t low = 0;
  int64_t high = space.table->rows() - 1;
  if (fits(high)) return high;
  while (high - low > 1) {
    const int64_t middle = std::midpoint(low, high);
    (fits(middle) ? low : high) = middle;
  }
  return low;
}

Problem make_problem(const Model& model, const Topology& topology, const PlannerOptions& options,
                     const CachedShares& shares, int ranks_in_use) {
  if (ranks_in_use == 0) ranks_in_use = topology.world_size;
  Problem problem{
      .tables = list_tables(model),
      .costs = with_cached_shares(
          make_cost_model(options.cost_model, topology, model, ranks_in_use), topology, shares),
      .rules = {.device = topology.compute_device,
                .world_size = topology.world_size,
                .torchrec_compatible = options.needs_torchrec_plan(),
                .column_multiple = column_multiple_of(options.cost_model),
                .has_idle_ranks = ranks_in_use < topology.world_size},
  };
  problem.pinned = options.pinned ? place_pinned(model, topology, *options.pinned,
                                                 problem.rules.torchrec_compatible)
                                  : Placement(problem.tables.size());
  problem.sums_ranks = problem.costs->ranks_share_threads();
  problem.pinned_costs = rank_costs(*problem.costs, model, topology.world_size, problem.pinned);
  problem.ranks = make_ranks(problem, topology, ranks_in_use);
  ItemMaker(problem).run(shares);
  check_shard_count(problem);
  return problem;
}

Placement to_placement(const Problem& problem, const Solution& solution) {
  Placement placement = problem.pinned;
  for (int item = 0; item < problem.item_count(); ++item) {
    for (const size_t t : problem.items[item].tables) {
      placement[t] = place_table(problem, *problem.tables[t].config, problem.space_of(item),
                                 solution.items[item]);
    }
  }
  return placement;
}

}  // namespace shardwright::planning
