#include "shardwright/cli/latency.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <future>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "shardwright/cli/progress_line.h"
#include "shardwright/core/arithmetic.h"
#include "shardwright/core/batch_shape.h"

namespace shardwright::cli {
namespace {

constexpr int64_t kFewestCalls = 5;

// One caller's calls.
struct Tally {
  std::vector<double> times_us;
  double total_us = 0;
  CallSize work;

  void add(double us, CallSize size) {
    times_us.push_back(us);
    total_us += us;
    work = {work.samples + size.samples, work.ids + size.ids};
  }
};

std::string format_time(double us) {
  return us < 1000 ? fmt::format("{:.1f} us", us) : fmt::format("{:.2f} ms", us / 1000);
}

}  // namespace

Latency time_forward(const ShardedModel& model, std::span<const Batch> batches,
                     TimingOptions options, const Ranks& ranks) {
  std::vector<CallSize> sizes;
  for (const Batch& batch : batches) {
    const bool on_host = batch.values.device.type == DeviceType::kCpu;
    sizes.push_back(
        {on_host ? measure_batch(batch).samples : batch.lengths->rows() / std::ssize(batch.keys),
         batch.values.rows()});
  }
  return time_calls([&](size_t batch) { model.forward(batches[batch]); }, sizes, std::move(options),
                    ranks, model.topology().serving);
}

Latency time_calls(const std::function<void(size_t)>& call, std::span<const CallSize> sizes,
                   TimingOptions options, const Ranks& ranks, Serving serving) {
  using Clock = std::chrono::steady_clock;
  if (options.callers > 1 && ranks.in_group() && serving == Serving::kSameBatch)
    refuse("--callers cannot go with same_batch, where all ranks must call in the same order");
  ProgressLine line("Timing");
  const ProgressCallback progress = ranks.rank() == 0 ? line.callback() : nullptr;

  std::atomic<int64_t> made = 0;
  const auto next_batch = [&] {
    const int64_t earlier = made++;
    if (options.before_call) options.before_call(earlier);
    return earlier % sizes.size();
  };
  for (int64_t i = 0; i < options.warmup_calls; ++i) call(next_batch());

  // Ranks that share their batches must make equally many calls, so rank 0's clock decides.
  if (!options.calls && ranks.in_group() && serving == Serving::kSameBatch) {
    const Clock::time_point start = Clock::now();
    for (int64_t i = 0; i < kFewestCalls; ++i) call(next_batch());
    const double each = std::chrono::duration<double>(Clock::now() - start).count() / kFewestCalls;
    options.calls =
        ranks.gather({std::max<int64_t>(std::llround(options.seconds / each), kFewestCalls)})[0][0];
  }

  const int64_t untimed = made;
  const auto take_turns = [&](Tally& own, bool shows_progress) {
    const auto goes_on = [&] {
      if (!options.calls)
        return std::ssize(own.times_us) < kFewestCalls || own.total_us < options.seconds * 1e6;
      return std::ssize(own.times_us) < ceil_div(*options.calls, options.callers);
    };
    while (goes_on()) {
      const size_t b = next_batch();
      const Clock::time_point start = Clock::now();
      call(b);
      own.add(std::chrono::duration<double, std::micro>(Clock::now() - start).count(), sizes[b]);
      if (shows_progress && progress && options.calls) progress(made - untimed, *options.calls);
    }
  };
  std::vector<Tally> tallies(options.callers);
  std::vector<std::future<void>> others;
  others.reserve(options.callers);
  for (int caller = 1; caller < options.callers; ++caller)
    others.push_back(std::async(std::launch::async, take_turns, std::ref(tallies[caller]), false));
  take_turns(tallies[0], true);
  for (std::future<void>& other : others) other.get();

  std::vector<double> times_us;
  double total_us = 0;
  double busy_us = 0;  // Of the caller that finished last.
  int64_t samples = 0;
  int64_t ids = 0;
  for (const Tally& own : tallies) {
    times_us.insert(times_us.end(), own.times_us.begin(), own.times_us.end());
    total_us += own.total_us;
    busy_us = std::max(busy_us, own.total_us);
    samples += own.work.samples;
    ids += own.work.ids;
  }
  std::ranges::sort(times_us);
  const int64_t calls = std::ssize(times_us);
  const auto percentile = [&](int64_t p) { return times_us[ceil_div(calls * p, 100) - 1]; };
  return {.calls = calls,
          .p50_us = percentile(50),
          .p90_us = percentile(90),
          .p99_us = percentile(99),
          .max_us = times_us.back(),
          .mean_us = total_us / static_cast<double>(calls),
          .samples_per_second = static_cast<double>(samples) / busy_us * 1e6,
          .ids_per_second = static_cast<double>(ids) / busy_us * 1e6};
}

std::string describe_latency(const Latency& latency) {
  return fmt::format("p50 {}, p90 {}, p99 {}, max {}, over {}", format_time(latency.p50_us),
                     format_time(latency.p90_us), format_time(latency.p99_us),
                     format_time(latency.max_us), counted(latency.calls, "call"));
}

void write_latency(const Latency& latency, JsonWriter& json) {
  json.field("calls", latency.calls);
  json.key("latency_us").begin_object(JsonLayout::kOneLine);
  json.field("p50", latency.p50_us).field("p90", latency.p90_us).field("p99", latency.p99_us);
  json.field("mean", latency.mean_us).field("max", latency.max_us).end();
  json.field("samples_per_second", latency.samples_per_second);
  json.field("ids_per_second", latency.ids_per_second);
}

}  // namespace shardwright::cli
