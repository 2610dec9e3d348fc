// What fresh weights cost a model that is serving: each change's time, its pause, and the latency
// of the requests that one thread sends meanwhile.

#include <algorithm>
#include <chrono>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include <fmt/format.h>

#include "shardwright/core/random.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/inference/shard.h"

namespace shardwright {
namespace {

constexpr int64_t kRows = 1'000'000;
constexpr int64_t kDim = 64;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// `prepare` is not timed.
void measure(const std::string& name, const ShardedModel& sharded, int repeats,
             const std::function<void()>& prepare, const std::function<ChangeReport()>& change) {
  std::vector<double> calls_ms;
  std::vector<double> pauses_ms;
  const ServingStats before = sharded.stats();
  for (int i = 0; i < repeats; ++i) {
    prepare();
    const auto start = std::chrono::steady_clock::now();
    pauses_ms.push_back(change().pause_ms);
    calls_ms.push_back(
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
            .count());
  }
  const LatencyHistogram latency = sharded.stats().since(before).latency;
  fmt::print("| {} | {:.3f} | {:.3f} | {:.3f} | {:.3f} |\n", name, median(calls_ms),
             median(pauses_ms), latency.percentile_ms(50), latency.percentile_ms(99));
}

void run() {
  Model model{.modules = {{}}, .batch_size = 32};
  for (int t = 0; t < 8; ++t) {
    model.modules[0].tables.push_back({.name = fmt::format("t{}", t),
                                       .num_embeddings = kRows,
                                       .embedding_dim = kDim,
                                       .pooling_factors = {10}});
  }
  model = complete_model(model);
  const RandomWeights weights(model, 0);
  const ShardedModel sharded = shard_quant_model(model, weights, {.runtime = {.threads = 1}}).model;
  const Batch batch = make_random_batch(model);
  const std::jthread caller([&](const std::stop_token& token) {
    while (!token.stop_requested()) sharded.forward(batch);
  });

  fmt::print("| Change | Call (ms) | Pause (ms) | Requests, p50 (ms) | p99 (ms) |\n");
  fmt::print("|---|---|---|---|---|\n");
  const auto rest = [] { std::this_thread::sleep_for(std::chrono::milliseconds(10)); };
  measure("None", sharded, 51, rest, [] { return ChangeReport(); });
  Random random(0);
  for (const int64_t count : {1, 1'000, 100'000}) {
    std::vector<int64_t> ids(count);
    std::vector<float> values(count * kDim);
    for (float& value : values) value = static_cast<float>(random.between(-1000, 1000)) / 1000;
    const auto rows = TensorView::matrix(view_of(values).data, ScalarType::kFloat32, count, kDim);
    const auto draw = [&] {
      for (int64_t& id : ids) id = random.between(0, kRows - 1);
      rest();
    };
    measure("Update of " + counted(count, "row"), sharded, 51, draw,
            [&] { return sharded.update_rows("t0", view_of(ids), rows); });
  }
  measure("Reload", sharded, 5, rest, [&] { return sharded.reload(weights); });
}

}  // namespace
}  // namespace shardwright

int main() { shardwright::run(); }
