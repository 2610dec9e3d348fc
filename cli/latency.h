// Times forward(), for `bench` and `verify`.

#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "shardwright/cli/ranks.h"
#include "shardwright/formats/json_writer.h"
#include "shardwright/sharding/sharded_model.h"

namespace shardwright::cli {

struct TimingOptions {
  int64_t warmup_calls = 3;
  std::optional<int64_t> calls;  // Unset: for `seconds`, and at least 5.
  double seconds = 1;
  int callers = 1;  // Threads, which share the calls. Each calls `before_call`.
  // If set, it is told how many calls have been made, before each. It is not timed.
  std::function<void(int64_t)> before_call;
};

struct Latency {
  int64_t calls = 0;
  double p50_us = 0;
  double p90_us = 0;
  double p99_us = 0;
  double max_us = 0;
  double mean_us = 0;
  double samples_per_second = 0;
  double ids_per_second = 0;
};

// Calls go through `batches` in order, round and round. Each is timed from the call until its
// output has been dropped, so bounds checks and the output's memory are included. A batch on a GPU
// must have lengths, with one bag for each key and sample.
Latency time_forward(const ShardedModel& model, std::span<const Batch> batches,
                     TimingOptions options, const Ranks& ranks);

struct CallSize {
  int64_t samples = 0;
  int64_t ids = 0;
};

// The same for any call, which is given the index of a batch in `sizes`.
Latency time_calls(const std::function<void(size_t)>& call, std::span<const CallSize> sizes,
                   TimingOptions options, const Ranks& ranks, Serving serving);

// "p50 120 us, p90 131 us, p99 1.20 ms, max 2.01 ms, over 8000 calls".
std::string describe_latency(const Latency& latency);
void write_latency(const Latency& latency, JsonWriter& json);

}  // namespace shardwright::cli
