#include "shardwright/planner/cache_budget.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "shardwright/core/cache_layout.h"
#include "shardwright/core/footprint.h"

namespace shardwright::planning {
namespace {

// From one size of cache that is priced to the next.
constexpr double kGrowth = 1.1;
// So that a shard that nobody reads still gets memory that is left over.
constexpr double kLeastMs = 1e-12;

struct Step {
  size_t shard = 0;
  int64_t to_bytes = 0;
  double ms_per_byte = 0;  // That it saves.
};

}  // namespace

CacheBudget::CacheBudget(std::span<const ShardTraffic> shards, const Topology& topology,
                         const SpillCosts& costs)
    : spill_(topology.spill) {
  const int64_t alignment = topology.resident_row_alignment();
  for (const ShardTraffic& shard : shards) {
    const CacheSizes sizes(*shard.table, shard.block, alignment, spill_);
    const int64_t whole_bytes = shard_rows_bytes(*shard.table, shard.block, alignment);
    Options& options = shards_.emplace_back();
    for (int64_t bytes = sizes.least_bytes(); bytes < whole_bytes;
         bytes = round_up(std::llround(static_cast<double>(bytes) * kGrowth), kCacheLineBytes)) {
      const double share =
          static_cast<double>(sizes.layout(bytes).slots) / static_cast<double>(shard.block.rows);
      options.push_back({bytes, kLeastMs + costs.added_ms(shard, share)});
    }
    options.push_back({whole_bytes, 0});
    least_bytes_ = saturating_add(least_bytes_, options.front().bytes);
  }
}

CacheBudget::Sharing CacheBudget::share_greedily(int64_t memory_bytes, double fine_ms) const {
  Sharing sharing;
  std::vector<Step> steps;
  for (const Options& options : shards_) {
    const auto saving = [&](const Option& from, const Option& to) {
      const double fine = &to == &options.back() ? fine_ms * static_cast<double>(to.bytes) : 0;
      return (from.ms - to.ms + fine) / static_cast<double>(to.bytes - from.bytes);
    };
    std::vector<const Option*> hull;
    for (const Option& option : options) {
      while (hull.size() > 1 &&
             saving(*hull[hull.size() - 2], *hull.back()) <= saving(*hull.back(), option))
        hull.pop_back();
      hull.push_back(&option);
    }
    for (size_t i = 1; i < hull.size(); ++i) {
      steps.push_back({sharing.bytes.size(), hull[i]->bytes, saving(*hull[i - 1], *hull[i])});
    }
    sharing.bytes.push_back(options.front().bytes);
  }
  std::ranges::stable_sort(steps, std::greater(), &Step::ms_per_byte);

  int64_t left = memory_bytes - least_bytes_;
  const Step* unfinished = nullptr;
  for (const Step& step : steps) {
    int64_t& bytes = sharing.bytes[step.shard];
    if (step.to_bytes - bytes <= left) {
      left -= step.to_bytes - bytes;
      bytes = step.to_bytes;
      continue;
    }
    if (unfinished == nullptr) unfinished = &step;
    if (fine_ms == 0) break;  // Under a fine, part of a step is worth much less than all of it.
  }
  if (unfinished == nullptr) return sharing;
  sharing.bytes[unfinished->shard] += left / kCacheLineBytes * kCacheLineBytes;
  sharing.ms_per_byte = unfinished->ms_per_byte;
  return sharing;
}

std::optional<std::vector<ShardStorage>> CacheBudget::share(int64_t memory_bytes,
                                                            int64_t spilled_bytes) const {
  constexpr int kFines = 60;
  constexpr double kLeastFineMs = 1e-18;
  for (int attempt = 0; attempt < kFines && least_bytes_ <= memory_bytes; ++attempt) {
    const Sharing sharing =
        share_greedily(memory_bytes, attempt == 0 ? 0 : std::ldexp(kLeastFineMs, attempt));
    std::vector<ShardStorage> storage(shards_.size());
    int64_t spilled = 0;
    for (size_t s = 0; s < shards_.size(); ++s) {
      if (sharing.bytes[s] >= shards_[s].back().bytes) continue;
      storage[s] = {spill_, sharing.bytes[s]};
      spilled = saturating_add(spilled, shards_[s].back().bytes);
    }
    if (spilled <= spilled_bytes) return storage;
  }
  return std::nullopt;
}

// The Lagrangian dual at the greedy price. A size between two options is no faster than the larger,
// and no smaller than the smaller.
double CacheBudget::least_added_ms(int64_t memory_bytes) const {
  if (least_bytes_ > memory_bytes) return 0;
  const double price = share_greedily(memory_bytes, 0).ms_per_byte;
  double ms = -price * static_cast<double>(memory_bytes);
  for (const Options& options : shards_) {
    double least = price * static_cast<double>(options.back().bytes);
    for (size_t i = 1; i < options.size(); ++i) {
      least = std::min(
          least, options[i].ms - kLeastMs + price * static_cast<double>(options[i - 1].bytes));
    }
    ms += least;
  }
  return std::max(ms, 0.0);
}

}  // namespace shardwright::planning
