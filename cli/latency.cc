#include "shardwright/cli/latency.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "shardwright/cli/progress_line.h"
#include "shardwright/core/arithmetic.h"
#include "shardwright/core/batch_shape.h"

namespace shardwright::cli {
namespace {

constexpr int64_t kFewestCalls = 5;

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
  ProgressLine line("Timing");
  const ProgressCallback progress = ranks.rank() == 0 ? line.callback() : nullptr;

  int64_t made = 0;
  const auto next_batch = [&] {
    if (options.before_call) options.before_call(made);
    return made++ % sizes.size();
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

  std::vector<double> times_us;
  double total_us = 0;
  int64_t samples = 0;
  int64_t ids = 0;
  while (options.calls ? std::ssize(times_us) < *options.calls
                       : std::ssize(times_us) < kFewestCalls || total_us < options.seconds * 1e6) {
    const size_t b = next_batch();
    const Clock::time_point start = Clock::now();
    call(b);
    times_us.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
    total_us += times_us.back();
    samples += sizes[b].samples;
    ids += sizes[b].ids;
    if (progress && options.calls) progress(std::ssize(times_us), *options.calls);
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
          .samples_per_second = static_cast<double>(samples) / total_us * 1e6,
          .ids_per_second = static_cast<double>(ids) / total_us * 1e6};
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
