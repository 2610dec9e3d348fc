#include "shardwright/sharding/store/reload_room.h"

#include <algorithm>
#include <memory>
#include <vector>

#include <fmt/format.h>

#include "shardwright/core/text.h"

namespace shardwright {
namespace {

struct RankRoom {
  Footprint held;
  Footprint added;
  int64_t excess_bytes = 0;  // Of both, over the capacity. It may be negative.
};

std::vector<RankRoom> measure(const Model& model, const Version& next, const Version& old) {
  const std::vector<Footprint> held =
      rank_footprints(old.weights->model(), old.topology, old.placement);
  std::vector<RankRoom> ranks;
  for (const Footprint& added : rank_footprints(model, next.topology, next.placement)) {
    const auto rank = static_cast<int>(ranks.size());
    ranks.push_back({held[rank], added,
                     saturating_add(held[rank].total_bytes(), added.table_bytes) -
                         next.topology.capacity_bytes(rank)});
  }
  return ranks;
}

double share_of(int64_t part, int64_t whole) {
  return part <= 0 ? 0 : std::min(static_cast<double>(part) / static_cast<double>(whole), 1.0);
}

// When the result is dropped, the caches take those shares back, if they still exist.
std::shared_ptr<const void> restore_later(const std::shared_ptr<const ResidentWeights>& weights,
                                          const std::vector<double>& shares) {
  return {nullptr, [weak = std::weak_ptr(weights), shares](const void* /*nothing*/) {
            if (const auto alive = weak.lock())
              alive->resize_caches(shares, CacheChange::kTakeBack);
          }};
}

}  // namespace

std::optional<std::string> find_lack_of_room(const Model& model, const Version& next,
                                             const Version& old) {
  const Topology& topology = next.topology;
  const std::vector<RankRoom> ranks = measure(model, next, old);
  std::vector<int64_t> on_host(topology.host_of(topology.world_size - 1) + 1);
  for (int rank = 0; rank < topology.world_size; ++rank) {
    const auto& [held, added, excess_bytes] = ranks[rank];
    int64_t& spilled = on_host[topology.host_of(rank)];
    spilled = saturating_add(spilled, saturating_add(held.host_bytes, added.host_bytes));
    if (excess_bytes <= held.cached_row_bytes + added.cached_row_bytes) continue;
    return fmt::format(
        "a reload holds both versions at once, but rank {} has room for {}: {} is serving, and "
        "the new shards need {}; plan for half of the memory, or use update_rows",
        rank, format_bytes(topology.capacity_bytes(rank)),
        format_bytes(held.total_bytes() - held.cached_row_bytes),
        format_bytes(added.table_bytes - added.cached_row_bytes));
  }
  const int64_t limit = topology.host_memory_bytes.value_or(kUnlimited);
  if (std::ranges::max(on_host) <= limit) return std::nullopt;
  return fmt::format(
      "a reload holds both versions at once, which spill {} to one host, but host_memory is {}",
      format_bytes(std::ranges::max(on_host)), format_bytes(limit));
}

void make_room(const Model& model, Version& next, const Version& old) {
  std::vector<double> of_old;
  for (const auto& [held, added, excess_bytes] : measure(model, next, old)) {
    next.withheld_shares.push_back(share_of(excess_bytes, added.cached_row_bytes));
    of_old.push_back(share_of(std::max<int64_t>(excess_bytes, 0) - added.cached_row_bytes,
                              held.cached_row_bytes));
  }
  next.borrowed_memory = restore_later(old.weights, of_old);
  old.weights->resize_caches(of_old, CacheChange::kGiveUp);
}

void grow_caches_after(const Version& old, const Version& next) {
  old.weights->keep_until_freed(restore_later(next.weights, next.withheld_shares));
}

}  // namespace shardwright
