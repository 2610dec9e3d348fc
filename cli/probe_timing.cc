#include "shardwright/cli/probe_timing.h"

#include <chrono>
#include <span>
#include <utility>
#include <vector>

#include "shardwright/cli/latency.h"
#include "shardwright/core/limits.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/quant/cuda/transfer.h"

namespace shardwright::cli {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr size_t kFewestBatches = 3;
constexpr int64_t kMostBatchBytes = int64_t{64} << 20;

// As many as can be made in the time.
std::vector<Batch> make_batches(const Model& model, double seconds, int rank) {
  const auto deadline = Clock::now() + Seconds(seconds);
  std::vector<Batch> batches;
  int64_t bytes = 0;
  while (batches.size() < kFewestBatches || (Clock::now() < deadline && bytes < kMostBatchBytes)) {
    const Batch& batch =
        batches.emplace_back(make_random_batch(model, {batches.size() * kMaxWorldSize + rank}));
    bytes += batch.values.size_bytes() + batch.lengths->size_bytes() +
             std::ssize(batch.keys) * int64_t{sizeof(std::string)};
  }
  return batches;
}

// A probe's batch has only ids and lengths.
void move_to_gpu(std::vector<Batch>& batches, cuda::Stream& stream) {
  for (Batch& batch : batches) {
    Batch moved{.keys = batch.keys};
    moved.values = moved.own(cuda::copy_to_gpu(batch.values, stream));
    moved.lengths = moved.own(cuda::copy_to_gpu(*batch.lengths, stream));
    batch = std::move(moved);
  }
  stream.synchronize();
}

}  // namespace

// Each batch is looked up once, and the first third only fill the cache. Making an id takes about
// as long as looking it up twice.
Measurement time_lookups(const Probe& probe, double seconds) {
  const ShardedModel model = probe.load({.threads = 1});
  const std::vector<Batch> batches = make_batches(model.model(), seconds * 2 / 3, 0);
  const int64_t warmup_calls = std::ssize(batches) / 3;
  const Latency latency =
      time_forward(model, batches, {warmup_calls, std::ssize(batches) - warmup_calls}, Ranks{});
  return {probe, latency.p50_us / 1000};
}

Measurement time_gpu_lookups(const Probe& probe, double seconds, int gpu) {
  const ShardedModel model = probe.load({.gpu = {{gpu}, /*defer_errors=*/true}});
  const std::shared_ptr<cuda::Stream> stream = cuda::open_gpu(gpu).new_stream();
  std::vector<Batch> batches = make_batches(model.model(), seconds, 0);
  move_to_gpu(batches, *stream);
  const auto mean_ms = [&](std::span<const Batch> some) {
    const Clock::time_point start = Clock::now();
    for (const Batch& batch : some) model.forward(batch, {stream->handle()});
    stream->synchronize();
    return 1000 * Seconds(Clock::now() - start).count() / static_cast<double>(some.size());
  };
  mean_ms(std::span(batches).first(batches.size() / 3));
  const double ms = mean_ms(std::span(batches).subspan(batches.size() / 3));
  model.check_deferred();
  return {probe, ms};
}

Measurement time_messages(const Probe& probe, double seconds, const Ranks& ranks,
                          const GpuOptions& gpus) {
  std::vector<Batch> batches;
  ranks.together("calibrate", [&] {
    if (!ranks.has_batch(probe.topology.serving, true)) return;
    batches = make_batches(probe.model(), seconds / 10, ranks.rank());
  });
  const ShardedModel model = probe.load({.threads = 1, .group = ranks.group, .gpu = gpus});
  Latency latency;
  ranks.look_up(model, [&] {
    if (const DeviceId device = model.output_device({}); device.type == DeviceType::kCuda) {
      move_to_gpu(batches, *cuda::open_gpu(device.index).stream());
    }
    if (!batches.empty()) latency = time_forward(model, batches, {.seconds = seconds * 0.9}, ranks);
  });
  return {probe, latency.p50_us / 1000};
}

}  // namespace shardwright::cli
