#include "shardwright/quant/cuda/lookups.h"

#include <algorithm>
#include <array>
#include <utility>

namespace shardwright::cuda {
namespace {

constexpr size_t kKinds = enum_names(LookupKind{}).size();

// Above this, so many bags have a second id that most warps of OneIdBagsKernel take its slow path.
constexpr double kMostIdsOfOneIdBags = 1.05;

bool can_take(LookupKind kind, const LookupTask& task) {
  switch (kind) {
    case LookupKind::kPlainBags:
      return PlainBagsKernel::can_take(task);
    case LookupKind::kOneIdBags:
      return task.is_plain();
    case LookupKind::kLongBags:
      return task.is_in_order();
    case LookupKind::kGeneral:
      break;
  }
  return true;
}

LookupKind choose(const LookupTask& task, double ids_per_bag, bool is_small) {
  LookupKind kind = LookupKind::kPlainBags;
  if (ids_per_bag <= kMostIdsOfOneIdBags) kind = LookupKind::kOneIdBags;
  if (is_small || ids_per_bag >= tuning().long_bag_ids) kind = LookupKind::kLongBags;
  kind = tuning().kernel.value_or(kind);
  return can_take(kind, task) ? kind : LookupKind::kGeneral;
}

int64_t blocks_of(LookupKind kind, const LookupTask& task) {
  switch (kind) {
    case LookupKind::kPlainBags:
      return PlainBagsKernel::blocks_of(task, tuning().shape);
    case LookupKind::kOneIdBags:
      return OneIdBagsKernel::blocks_of(task, tuning().shape);
    case LookupKind::kLongBags:
      return LongBagsKernel::blocks_of(task);
    case LookupKind::kGeneral:
      break;
  }
  return LookupKernel::blocks_of(task);
}

}  // namespace

bool is_small_call(int64_t bags) { return !tuning().kernel && bags <= tuning().small_call_bags; }

int bags_per_block(int columns, double ids_per_bag) {
  return static_cast<int>(std::clamp<double>(tuning().ids_per_block / std::max(ids_per_bag, 1.0), 1,
                                             Tiling::most_bags_per_block(columns)));
}

void Lookups::add(const LookupTask& task, double ids_per_bag) {
  entries_.push_back({task, ids_per_bag});
  bags_ += task.rows;
}

void Lookups::launch(Scratch& scratch, Faults* faults, ReloadGuard guard) const {
  std::array<TaskList<LookupTask>, kKinds + 1> lists;  // The last is for shards with a cache.
  for (auto [task, ids_per_bag] : entries_) {
    if (task.shard.cache != nullptr) {
      lists.back().add(task, CachedLookupKernel::blocks_of(task));
      continue;
    }
    const LookupKind kind = choose(task, ids_per_bag, is_small_call(bags_));
    task.bags_per_block = bags_per_block(task.shard.columns, ids_per_bag);
    lists[static_cast<size_t>(kind)].add(task, blocks_of(kind, task));
  }
  const std::array tables =
      TaskList<LookupTask>::upload_all(std::span(std::as_const(lists)), scratch);
  const auto of = [&](LookupKind kind) {
    return LookupLaunch{tables[static_cast<size_t>(kind)], faults, guard};
  };
  Stream& stream = scratch.stream();
  stream.launch(LongBagsKernel{of(LookupKind::kLongBags)});
  stream.launch(LookupKernel{of(LookupKind::kGeneral)});
  stream.launch(PlainBagsKernel{of(LookupKind::kPlainBags), tuning().shape});
  stream.launch(OneIdBagsKernel{of(LookupKind::kOneIdBags), tuning().shape});
  if (caches_ != nullptr) caches_->launch({{{tables.back(), faults, guard}}}, stream);
}

}  // namespace shardwright::cuda
