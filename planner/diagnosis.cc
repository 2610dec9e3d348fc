#include "shardwright/planner/diagnosis.h"

#include <algorithm>
#include <optional>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace shardwright::planning {
namespace {

using enum ShardingType;

int64_t to_bytes(double bytes) { return bytes < 0x1p63 ? static_cast<int64_t>(bytes) : kUnlimited; }

// "143.05 MiB (150000000 bytes)".
std::string exact_bytes(int64_t bytes) {
  if (bytes < 1024) return counted(bytes, "byte");
  return fmt::format("{} ({} bytes)", format_bytes(bytes), bytes);
}

std::string item_label(const Problem& problem, const Item& item) {
  const TableRef first = problem.tables[item.tables.front()];
  const std::optional<std::string>& group = first.config->constraints.colocate;
  if (!group) return first.label();
  return fmt::format(
      "colocate group {} ({}{})", in_quotes(*group), first.label(),
      item.tables.size() > 1 ? fmt::format(" and {} more", item.tables.size() - 1) : "");
}

// Empty if the table, taken alone, has some option.
std::string why_no_option(const Problem& problem, TableRef ref) {
  const TableConfig& table = *ref.config;
  const Constraints& constraints = table.constraints;
  if (constraints.sharding_types && constraints.sharding_types->empty()) {
    return "its constraint sharding_types is empty";
  }
  if (constraints.ranks && std::ranges::none_of(*constraints.ranks, [&](int rank) {
        return rank < problem.world_size();
      })) {
    return fmt::format("its constraint ranks is [{}], but the ranks are 0 to {}",
                       fmt::join(*constraints.ranks, ", "), problem.world_size() - 1);
  }
  if (whole_type(table, problem.rules)) return {};
  std::vector<std::string> reasons;
  for (const ShardingType type : {kColumnWise, kRowWise, kReplicated}) {
    if (!constraints.allows(type)) continue;
    const std::string reason = why_not(table, type, problem.rules);
    reasons.push_back(fmt::format(
        "{}, but {}", type,
        reason.empty() ? "TorchRec needs a row shard on every rank, which its constraint " +
                             std::string(constraints.colocate ? "colocate" : "ranks") + " forbids"
                       : reason));
  }
  return fmt::format("its constraint sharding_types allows {}", fmt::join(reasons, "; and "));
}

std::optional<Obstacle> item_without_option(const Problem& problem) {
  std::optional<Obstacle> obstacle;
  for (const Item& item : problem.items) {
    if (!problem.spaces[item.space].empty()) continue;
    if (!obstacle) {
      obstacle = {Obstacle::Kind::kNoOption,
                  item_label(problem, item) +
                      " has no rank that the constraints and pins of all its tables allow"};
      for (const size_t t : item.tables) {
        const std::string reason = why_no_option(problem, problem.tables[t]);
        if (reason.empty()) continue;
        obstacle->cause = problem.tables[t].label() + " has no legal sharding: " + reason;
        break;
      }
    }
    obstacle->tables.insert(obstacle->tables.end(), item.tables.begin(), item.tables.end());
  }
  return obstacle;
}

std::optional<Obstacle> overfull_with_pins(const Problem& problem) {
  const auto fullest = std::ranges::min_element(problem.ranks, {}, &Rank::room_bytes);
  if (fullest->room_bytes >= 0) return std::nullopt;
  const auto rank = static_cast<int>(fullest - problem.ranks.begin());
  const auto resident = std::ranges::find_if(problem.pinned, [&](const TablePlacement& placed) {
    return std::ranges::count(placed.shards, rank, &Shard::rank) > 0;
  });
  const int64_t shortfall = to_bytes(-fullest->room_bytes);
  return Obstacle{Obstacle::Kind::kTooLarge,
                  fmt::format("the tables pinned to rank {}, {} among them, overfill it by {}",
                              rank, problem.tables[resident - problem.pinned.begin()].label(),
                              exact_bytes(shortfall)),
                  shortfall, shortfall};
}

struct Finest {
  int64_t bytes = kUnlimited;
  std::string how;
};

// No option's largest shard is smaller than this.
Finest finest_option(const Problem& problem, const SearchSpace& space) {
  Finest finest;
  const auto consider = [&](int64_t bytes, std::string how) {
    if (finest.how.empty() || bytes < finest.bytes) finest = {bytes, std::move(how)};
  };
  const int64_t ranks = std::ssize(problem.rank_sets[space.rank_set]);
  if (space.whole) consider(space.whole->bytes, "whole");
  if (space.columns) {
    const ColumnCuts& cuts = *space.columns;
    const int64_t dim = space.table->embedding_dim;
    const int64_t shards = std::min(ranks, dim / cuts.least);
    int64_t width = ceil_div(dim, shards);
    while (width % cuts.step != 0 && width % cuts.step != dim % cuts.step) ++width;
    consider(cuts.cost(width).bytes, fmt::format("even as {} column shards", shards));
  }
  if (space.rows) {
    consider(problem.piece_cost(space, Cut::kRows, ceil_div(space.table->rows(), ranks)).bytes,
             fmt::format("even as {} row shards", std::min(ranks, space.table->rows())));
  }
  if (space.spread) {
    consider(space.spread->runs.front().cost.bytes,
             space.spread->type == kRowWise ? "even as row shards" : "as a replica");
  }
  return finest;
}

std::string limiting_constraints(const Constraints& constraints) {
  std::string text;
  if (constraints.sharding_types) {
    std::vector<ShardingType> types = *constraints.sharding_types;
    std::ranges::sort(types);
    text += fmt::format("; its constraint sharding_types is [{}]", fmt::join(types, ", "));
  }
  if (constraints.ranks) {
    text += fmt::format("; its constraint ranks is [{}]", fmt::join(*constraints.ranks, ", "));
  }
  return text;
}

std::optional<Obstacle> item_too_large(const Problem& problem) {
  std::vector<double> most_room;
  for (const std::vector<int>& set : problem.rank_sets) {
    double& most = most_room.emplace_back(0);
    for (const int rank : set) most = std::max(most, problem.ranks[rank].room_bytes);
  }
  Obstacle worst{Obstacle::Kind::kTooLarge};
  int64_t too_large = 0;
  for (const Item& item : problem.items) {
    const SearchSpace& space = problem.spaces[item.space];
    const Finest finest = finest_option(problem, space);
    const int64_t room = to_bytes(most_room[space.rank_set]);
    if (finest.bytes <= room) continue;
    ++too_large;
    worst.tables.insert(worst.tables.end(), item.tables.begin(), item.tables.end());
    if (finest.bytes - room <= worst.shortfall_bytes) continue;
    worst.shortfall_bytes = worst.shortfall_per_rank_bytes = finest.bytes - room;
    worst.cause = fmt::format(
        "{} needs {} on one rank, {}, but no rank that it may use has more than {}: {} short{}",
        item_label(problem, item), exact_bytes(finest.bytes), finest.how, exact_bytes(room),
        exact_bytes(worst.shortfall_bytes),
        limiting_constraints(problem.tables[item.tables.front()].config->constraints));
  }
  if (too_large == 0) return std::nullopt;
  if (too_large > 1)
    worst.cause += fmt::format("; {} too large as well",
                               counted(too_large - 1, "other") + (too_large > 2 ? " are" : " is"));
  return worst;
}

double least_bytes(const SearchSpace& space) {
  if (space.whole) {
    // A replica needs no buffers, so on few ranks it can be the smaller.
    if (!space.spread || space.spread->type != kReplicated)
      return static_cast<double>(space.whole->bytes);
  }
  double spread_bytes = 0;
  for (const Spread::Run& run : space.spread->runs) {
    spread_bytes += static_cast<double>(run.cost.bytes) * (run.end - run.begin);
  }
  return space.whole ? std::min(spread_bytes, static_cast<double>(space.whole->bytes))
                     : spread_bytes;
}

// Sums over the items that cannot leave the rank set.
Obstacle crowding(const Problem& problem, const std::vector<int>& ranks) {
  std::vector<bool> is_inside;
  is_inside.reserve(problem.rank_sets.size());
  for (const std::vector<int>& set : problem.rank_sets) {
    is_inside.push_back(std::ranges::includes(ranks, set));
  }
  double room = 0;
  for (const int rank : ranks) room += problem.ranks[rank].room_bytes;
  double needed = 0;
  double largest_bytes = -1;
  const Item* largest = nullptr;
  for (const Item& item : problem.items) {
    const SearchSpace& space = problem.spaces[item.space];
    if (!is_inside[space.rank_set]) continue;
    needed += least_bytes(space);
    if (least_bytes(space) <= largest_bytes) continue;
    largest_bytes = least_bytes(space);
    largest = &item;
  }
  if (largest == nullptr) return {};

  const bool everywhere = std::ssize(ranks) == problem.world_size();
  const std::string needs = fmt::format(
      "the tables{} need at least {}",
      everywhere
          ? ""
          : fmt::format(" that the constraint ranks confines to [{}]", fmt::join(ranks, ", ")),
      exact_bytes(to_bytes(needed)));
  const std::string has =
      fmt::format("{} on {}", exact_bytes(to_bytes(room)), counted(std::ssize(ranks), "rank"));
  const std::string culprit = fmt::format(
      "; the largest is {}, at {}{}", item_label(problem, *largest),
      format_bytes(to_bytes(largest_bytes)),
      limiting_constraints(problem.tables[largest->tables.front()].config->constraints));
  if (needed <= room) {
    return {
        Obstacle::Kind::kPacking,
        fmt::format("{} of the {}, but their shards could not be packed{}", needs, has, culprit)};
  }
  const int64_t shortfall = to_bytes(needed - room);
  return {
      Obstacle::Kind::kTooLarge,
      fmt::format("{}, but there is {}: {} short{}", needs, has, exact_bytes(shortfall), culprit),
      shortfall, ceil_div(shortfall, std::ssize(ranks))};
}

}  // namespace

Obstacle find_obstacle(const Problem& problem) {
  for (const auto find : {item_without_option, overfull_with_pins, item_too_large}) {
    if (std::optional<Obstacle> obstacle = find(problem)) return *obstacle;
  }
  constexpr size_t kMostSetsTried = 64;
  for (size_t s = 0; s < std::min(problem.rank_sets.size(), kMostSetsTried); ++s) {
    Obstacle obstacle = crowding(problem, problem.rank_sets[s]);
    if (obstacle.kind == Obstacle::Kind::kTooLarge) return obstacle;
  }
  return crowding(problem, problem.rank_sets.front());
}

void state_shortfall(const Obstacle& obstacle, Diagnosis& diagnosis) {
  const auto memory = std::ranges::find(diagnosis.remedies, RemedyKind::kMemory, &Remedy::kind);
  if (obstacle.kind != Obstacle::Kind::kPacking || memory == diagnosis.remedies.end()) return;
  diagnosis.shortfall_bytes = memory->amount;
  diagnosis.cause += fmt::format("; each rank is at most {} short", exact_bytes(memory->amount));
}

}  // namespace shardwright::planning
