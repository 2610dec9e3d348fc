// What a model reports about its serving and about changes to its weights.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardwright {

// Of one update_rows() or reload().
struct ChangeReport {
  int64_t version = 0;     // The one that now serves. Loading makes version 0.
  double pause_ms = 0;     // For how long this process held new requests back.
  int64_t pruned_ids = 0;  // Ids of an update that have no row, and so changed nothing.
};

// Durations, in 16 bins to each doubling.
struct LatencyHistogram {
  static constexpr size_t kBins = 640;  // The last one takes all from about two hours up.

  std::array<int64_t, kBins> counts = {};

  static size_t bin_of(int64_t nanoseconds);

  // To within 3.2%; 100 gives the longest. It is 0 if nothing has been counted.
  double percentile_ms(double percent) const;
};

struct TableStats {
  std::string name;      // "<module path>/<table>".
  int64_t requests = 0;  // Those that asked for any of its outputs.
  int64_t ids = 0;       // As they were given: with -1 and skipped ones, and a shared bag's once.
  int64_t skipped_ids = 0;
  int64_t bytes = 0;  // Of its shards in this process.
  // Raw ids that its id map did not have. They are counted where the shards lie, whoever sent them.
  int64_t missed_ids = 0;

  // The rest is of its shards in this process that spill or are mapped. Rows are counted where the
  // shards lie. A row that one call asks for twice may be a miss, and then a hit.
  int64_t cache_hits = 0;
  int64_t cache_misses = 0;
  int64_t spilled_bytes = 0;    // On disk or on the host. `bytes` has the caches.
  int64_t mapped_bytes = 0;     // They are no part of `bytes`.
  int64_t unchecked_bytes = 0;  // Of those, what the background check has yet to read.
  int64_t updated_bytes = 0;    // Updated rows that are kept in memory, in place of the file's.

  // Unset until a row cache has been asked for a row.
  std::optional<double> hit_rate() const;
};

// Counts are of this process's calls, through any handle, since the model was loaded.
struct ServingStats {
  int64_t requests = 0;         // Those that were answered. The rest counts no others.
  int64_t failed_requests = 0;  // Those that threw.
  // Answered requests that are missing from the tables' ids and skipped ids, because only a GPU saw
  // them: the batch's lengths lay there, or the call did not wait.
  int64_t uncounted_requests = 0;
  LatencyHistogram latency;
  std::vector<TableStats> tables;  // By table index.
  int64_t bytes = 0;               // Of all shards in this process.

  int64_t version = 0;
  int64_t updates = 0;
  int64_t reloads = 0;
  LatencyHistogram pauses;

  // "io_uring" or "pread", and whether it bypasses the page cache. Empty if no shard is on disk.
  std::string disk_reader;
  bool direct_io = false;

  // With the counts of the time since `earlier`, which came from the same model.
  ServingStats since(const ServingStats& earlier) const;
};

}  // namespace shardwright
