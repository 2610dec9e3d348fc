#include "shardwright/sharding/lookup/request_counters.h"

namespace shardwright {

StatsRegistry::StatsRegistry(const Model& model) {
  for (const TableRef table : list_tables(model)) {
    settled_.tables.push_back({table.module->path + "/" + table.config->name});
  }
}

void StatsRegistry::count_failed_request() {
  const std::lock_guard lock(mutex_);
  ++settled_.failed_requests;
}

ServingStats StatsRegistry::read() const {
  const std::lock_guard lock(mutex_);
  ServingStats stats = settled_;
  for (const RequestCounters* counters : counters_) counters->add_to(stats);
  return stats;
}

RequestCounters::RequestCounters(StatsRegistry& registry, const LookupPlan& plan)
    : registry_(registry),
      plan_(plan),
      ids_(plan.features.size()),
      skipped_ids_(plan.outputs.size()) {
  const std::lock_guard lock(registry_.mutex_);
  registry_.counters_.insert(this);
}

RequestCounters::~RequestCounters() {
  const std::lock_guard lock(registry_.mutex_);
  add_to(registry_.settled_);
  registry_.counters_.erase(this);
}

void RequestCounters::count_ids(const BoundBatch& batch, int64_t skipped_ids) {
  Counter* const ids = ids_.data();
  for (size_t f = 0, features = ids_.size(); f < features; ++f) ids[f].add(batch.range_of(f).ids);
  for (size_t d = 0; skipped_ids > 0 && d < skipped_ids_.size(); ++d) {
    const int64_t count = batch.count_bad_ids(plan_.outputs[d]);
    skipped_ids_[d].add(count);
    skipped_ids -= count;
  }
}

void RequestCounters::add_to(ServingStats& stats) const {
  int64_t requests = 0;
  for (size_t bin = 0; bin < latency_.size(); ++bin) {
    const int64_t count = latency_[bin].get();
    stats.latency.counts[bin] += count;
    requests += count;
  }
  stats.requests += requests;
  stats.uncounted_requests += uncounted_requests_.get();

  std::vector<bool> is_read(stats.tables.size());
  for (size_t d = 0; d < plan_.outputs.size(); ++d) {
    const OutputLookup& output = plan_.outputs[d];
    const size_t t = plan_.layout->outputs[output.output].table;
    if (!is_read[t]) stats.tables[t].requests += requests;
    is_read[t] = true;
    stats.tables[t].ids += ids_[output.feature].get();
    stats.tables[t].skipped_ids += skipped_ids_[d].get();
  }
}

}  // namespace shardwright
