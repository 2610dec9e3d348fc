// The counting behind stats(). A request writes only to counters that it has to itself, by feature.
// They are added up, by table, when somebody asks.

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

  // Only the counts of requests and ids.
  ServingStats read() const;

 private:
  friend class RequestCounters;

  mutable ForkSafeMutex mutex_;
  ServingStats settled_;  // From failed requests, and counters that have been destroyed.
  std::unordered_set<const RequestCounters*> counters_;
};

// For one thread at a time, while the registry reads it on any. Its arguments must outlive it.
class RequestCounters {
 public:
  RequestCounters(StatsRegistry& registry, const LookupPlan& plan);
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
  const LookupPlan& plan_;
  std::vector<Counter> ids_;          // By feature.
  std::vector<Counter> skipped_ids_;  // By output.
  Counter uncounted_requests_;
  std::array<Counter, LatencyHistogram::kBins> latency_;
};

}  // namespace shardwright
