#include "shardwright/planner/remedies.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>
#include <utility>

#include <fmt/format.h>

#include "shardwright/planner/solve.h"
#include "shardwright/planner/world_size.h"

namespace shardwright::planning {
namespace {

using enum ShardingType;

// Returns false if it has nothing to change in this table.
using TableChange = std::function<bool(TableConfig&)>;

// The least x in (failing, most] that works, to within `precision` of it. It tries `first`, doubles
// until one works, and bisects.
std::optional<int64_t> least_working(int64_t failing, int64_t first, int64_t most,
                                     const std::function<bool(int64_t)>& works) {
  constexpr int64_t kPrecision = 32;  // One part in this many.
  int64_t working = first;
  while (!works(working)) {
    if (working >= most) return std::nullopt;
    failing = working;
    working = std::min(saturating_mul(working, 2), most);
  }
  while (working - failing > std::max<int64_t>(working / kPrecision, 1)) {
    const int64_t middle = std::midpoint(failing, working);
    (works(middle) ? working : failing) = middle;
  }
  return working;
}

class RemedyFinder {
 public:
  RemedyFinder(const Model& model, const Topology& topology, const PlannerOptions& options,
               const Obstacle& obstacle)
      : model_(model),
        topology_(topology),
        options_(options),
        obstacle_(obstacle),
        tables_(list_tables(model)),
        suspects_(tables_.size()) {
    std::vector<bool> at_fault(tables_.size());
    for (const size_t t : obstacle.tables) at_fault[t] = true;
    std::iota(suspects_.begin(), suspects_.end(), 0);
    std::ranges::stable_sort(suspects_, std::greater(), [&](size_t t) {
      const TableConfig& table = *tables_[t].config;
      return std::pair<bool, int64_t>(at_fault[t],
                                      table.rows() * row_bytes(table.type(), table.embedding_dim));
    });
  }

  std::vector<Remedy> run() && {
    const bool for_memory = obstacle_.kind != Obstacle::Kind::kNoOption;
    if (for_memory) add_memory();
    add_ranks();
    for (const ShardingType type : {kTableWise, kRowWise, kColumnWise}) allow(type);
    relax_constraints();
    if (for_memory) {
      change_tables(RemedyKind::kInt4, "INT4 (data_type)", [](TableConfig& table) {
        if (bits_per_value(table.type()) <= 4) return false;
        table.data_type = DataType::kInt4;
        return true;
      });
    }
    relax_options();
    if (for_memory) spill();
    return std::move(remedies_);
  }

 private:
  void add_memory() {
    if (topology_.memory_bytes.empty()) return;
    constexpr int64_t kMostAdded = int64_t{1} << 52;
    const int64_t memory = std::ranges::max(topology_.memory_bytes);
    const double needed = std::ceil(static_cast<double>(obstacle_.shortfall_per_rank_bytes) /
                                    (1 - topology_.reserve_fraction));
    if (needed > kMostAdded) return;
    const auto least = static_cast<int64_t>(needed);
    const auto works = [&](int64_t added) {
      Topology roomier = topology_;
      for (int64_t& bytes : roomier.memory_bytes) bytes = saturating_add(bytes, added);
      return can_plan(model_, roomier, options_);
    };
    // A step much smaller than this seldom helps, and each that fails costs a whole search.
    const int64_t modest = std::max<int64_t>(memory / 128, 1);
    std::optional<int64_t> added = least;
    if (least == 0 || !works(least)) {
      added = least_working(least + modest / 2, least + modest, kMostAdded, works);
    }
    if (!added) return;
    const int64_t total = saturating_add(memory, *added);
    remedies_.push_back(
        {RemedyKind::kMemory,
         topology_.memory_bytes.size() == 1
             ? fmt::format("{} of memory on each rank (--memory {})", format_bytes(total), total)
             : fmt::format("{} ({} bytes) more memory on each rank", format_bytes(*added), *added),
         *added});
  }

  void add_ranks() {
    Topology growing = topology_;
    if (growing.memory_bytes.size() > 1) return;
    if (growing.local_world_size == growing.world_size) growing.local_world_size = 0;
    const std::optional<int> found =
        search_world_sizes(model_, growing, options_, topology_.world_size + 1).found;
    if (!found) return;
    remedies_.push_back(
        {RemedyKind::kWorldSize, fmt::format("{0} ranks (--world-size {0})", *found), *found});
  }

  void allow(ShardingType type) {
    change_tables(RemedyKind::kShardingType, fmt::format("{} allowed (sharding_types)", type),
                  [type](TableConfig& table) {
                    if (table.constraints.allows(type)) return false;
                    table.constraints.sharding_types->push_back(type);
                    return true;
                  });
  }

  void relax_constraints() {
    const auto drop = [&](std::string_view name, auto member) {
      change_tables(RemedyKind::kConstraint, fmt::format("no constraint {}", name),
                    [member](TableConfig& table) {
                      return std::exchange(table.constraints.*member, std::nullopt).has_value();
                    });
    };
    drop("ranks", &Constraints::ranks);
    drop("colocate", &Constraints::colocate);
    for (const int64_t width : {16, 4}) {
      const bool helped =
          change_tables(RemedyKind::kConstraint, fmt::format("min_partition {}", width),
                        [width](TableConfig& table) {
                          std::optional<int64_t>& least = table.constraints.min_partition;
                          if (!table.constraints.allows(kColumnWise)) return false;
                          return std::exchange(least, std::min(least.value_or(width), width))
                                     .value_or(kDefaultMinPartition) > width;
                        });
      if (helped) break;
    }
  }

  void spill() {
    if (options_.needs_torchrec_plan()) return;
    Topology spilling = topology_;
    spilling.spill = spill_of(topology_.compute_device);
    spilling.host_memory_bytes.reset();
    if (spilling == topology_ || !can_plan(model_, spilling, options_)) return;
    remedies_.push_back(
        {RemedyKind::kSpill,
         topology_.spill != Spill::kNone
             ? "more memory on each host (--host-memory)"
             : fmt::format("cold rows {}, behind a row cache (--spill {})",
                           spilling.spill == Spill::kDisk ? "left on disk" : "in the host's memory",
                           spilling.spill)});
  }

  void relax_options() {
    const auto attempt = [&](const PlannerOptions& options, const char* text) {
      if (can_plan(model_, topology_, options)) remedies_.push_back({RemedyKind::kOption, text});
    };
    if (PlannerOptions options = options_; std::exchange(options.pinned, std::nullopt)) {
      attempt(options, "no pinned tables (leave out --pin)");
    }
    if (PlannerOptions options = options_; std::exchange(options.torchrec_compatible, false)) {
      attempt(options, "a plan that TorchRec need not execute (leave out --torchrec-compatible)");
    }
  }

  // Applies the change to as few tables as it takes: those at fault first, then the largest.
  bool change_tables(RemedyKind kind, std::string_view what, const TableChange& change) {
    std::vector<size_t> changeable;
    for (const size_t t : suspects_) {
      TableConfig copy = *tables_[t].config;
      if (change(copy)) changeable.push_back(t);
    }
    const auto works = [&](int64_t count) {
      Model changed = model_;
      std::vector<TableConfig*> tables;
      for (ModuleConfig& module : changed.modules) {
        for (TableConfig& table : module.tables) tables.push_back(&table);
      }
      for (const size_t t : std::span(changeable).first(count)) change(*tables[t]);
      return can_plan(changed, topology_, options_);
    };
    const int64_t all = std::ssize(changeable);
    if (all == 0 || !works(all)) return false;
    changeable.resize(least_working(0, 1, all, works).value_or(all));
    remedies_.push_back({kind, fmt::format("{} for {}", what, list(changeable)), 0, changeable});
    return true;
  }

  std::string list(std::span<const size_t> tables) const {
    constexpr size_t kMostNamed = 4;
    std::string text;
    for (const size_t t : tables.first(std::min(tables.size(), kMostNamed))) {
      text += (text.empty() ? "" : ", ") + tables_[t].label();
    }
    if (tables.size() > kMostNamed) {
      text += fmt::format(" and {} more, next in size", tables.size() - kMostNamed);
    }
    return text;
  }

  const Model& model_;
  const Topology& topology_;
  const PlannerOptions& options_;
  const Obstacle& obstacle_;
  std::vector<TableRef> tables_;
  std::vector<size_t> suspects_;
  std::vector<Remedy> remedies_;
};

}  // namespace

std::vector<Remedy> find_remedies(const Model& model, const Topology& topology,
                                  const PlannerOptions& options, const Obstacle& obstacle) {
  return RemedyFinder(model, topology, options, obstacle).run();
}

}  // namespace shardwright::planning
