// The counting behind stats(). A request writes only to a counters that it has to itself, by
// feature. Tallies are added up, by table, when somebody asks.

#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <unordered_set>
#include <vector>

#include "shardwright/core/fork.h"
#include "shardwright/sharding/lookup/bound_batch.h"
#include "shardwright/sharding/types/stats.h"

namespace shardwright {

class RequestCounters;

// A model's counts. Any thread may call.
class StatsRegistry {
 public:
  explicit StatsRegistry(const Model& model);

  void count_failed_request();
  // `kind` is ServingStats::updates or reloads.
  ChangeReport count_change(int64_t ServingStats::* kind, std::chrono::nanoseconds pause);

  // Without the bytes.
  ServingStats read() const;

 private:
  friend class RequestCounters;

  mutable ForkSafeMutex mutex_;
  ServingStats settled_;  // All but the tallies that live.
  std::unordered_set<const RequestCounters*> counters_;
};

// For one thread at a time, while the registry reads it on any. Its arguments must outlive it.
class RequestCounters {
 public:
  RequestCounters(StatsRegistry& registry, const Schedule& schedule);
  RequestCounters(const RequestCounters&) = delete;
  RequestCounters& operator=(const RequestCounters&) = delete;
  ~RequestCounters();

  // A request calls one of the first two, and then the third. The batch's ids are read only if some
  // were skipped.
  void count_ids(const BoundBatch& batch, int64_t skipped_ids);
  void count_unseen_ids() { uncounted_requests_.add(1); }
  void count_request(std::chrono::nanoseconds latency) {
    latency_[LatencyHistogram::bin_of(latency.count())].add(1);
  }

  void add_to(ServingStats& stats) const;

 private:
  // With one writer, adding needs no locked instruction.
  class Counter {
   public:
    void add(int64_t count) { value_.store(get() + count, std::memory_order_relaxed); }
    int64_t get() const { return value_.load(std::memory_order_relaxed); }

   private:
    std::atomic<int64_t> value_ = 0;
  };

  StatsRegistry& registry_;
  const Schedule& schedule_;
  std::vector<Counter> ids_;          // By feature.
  std::vector<Counter> skipped_ids_;  // By demand.
  Counter uncounted_requests_;
  std::array<Counter, LatencyHistogram::kBins> latency_;
};

}  // namespace shardwright
