// Times requests whose per-request features are sent once, against the same requests expanded
// beforehand. Both go through forward() on one thread, over 2 ranks. Fails if their outputs differ.
//
//   tools/bazel run //bench/broadcast

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <exception>
#include <vector>

#include <fmt/format.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/core/error.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/inference/shard.h"

namespace shardwright {
namespace {

constexpr int kRounds = 15;
constexpr int kRequestsPerRound = 40;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

double median_latency_us(const ShardedModel& model, const std::vector<Batch>& batches) {
  using Clock = std::chrono::steady_clock;
  std::vector<double> times;
  for (const Batch& batch : batches) {
    const Clock::time_point start = Clock::now();
    model.forward(batch);
    times.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
  }
  return median(std::move(times));
}

bool are_identical(const OutputTensor& a, const OutputTensor& b) {
  const TensorView x = a.values.view;
  const TensorView y = b.values.view;
  return x.sizes == y.sizes && std::memcmp(x.data, y.data, x.size_bytes()) == 0;
}

void run(const char* config) {
  const Model model = read_config(config).model;
  const ShardedModel sharded =
      shard_quant_model(model, RandomWeights(model, 0),
                        {.topology = {.world_size = 2}, .runtime = {.threads = 1}})
          .model;
  constexpr size_t kShared = 0;
  constexpr size_t kExpanded = 1;
  std::array<std::vector<double>, 2> latencies;
  std::vector<double> ratios;
  uint64_t seed = 0;
  for (int round = 0; round < kRounds; ++round) {
    std::array<std::vector<Batch>, 2> batches;
    for (int i = 0; i < kRequestsPerRound; ++i) {
      batches[kShared].push_back(make_random_batch(model, {++seed}));
      batches[kExpanded].push_back(expand_batch(batches[kShared].back()));
    }
    // Whichever goes second finds the rows in cache, so they take turns.
    const size_t first = round % 2;
    for (const size_t form : {first, 1 - first}) {
      latencies[form].push_back(median_latency_us(sharded, batches[form]));
    }
    ratios.push_back(latencies[kExpanded].back() / latencies[kShared].back());
    for (int i = 0; i < kRequestsPerRound; ++i) {
      if (!std::ranges::equal(sharded.forward(batches[kShared][i]).matrices,
                              sharded.forward(batches[kExpanded][i]).matrices, are_identical)) {
        fail(ErrorKind::kInternal, "the outputs of request {} of round {} differ", i, round);
      }
    }
  }
  fmt::print("expanded beforehand  {:8.1f} us\n", median(latencies[kExpanded]));
  fmt::print("sent once            {:8.1f} us\n", median(latencies[kShared]));
  fmt::print("{:.1f}x ({:.1f}x to {:.1f}x over {} rounds); all {} outputs are identical\n",
             median(ratios), std::ranges::min(ratios), std::ranges::max(ratios), kRounds, seed);
}

}  // namespace
}  // namespace shardwright

int main(int argc, char** argv) {
  try {
    if (argc != 2) shardwright::refuse("usage: broadcast CONFIG");
    shardwright::run(argv[1]);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
