// One side of bench/spill/compare.py:
//
//   worker write CHECKPOINT ROWS DIM
//   worker write-rocksdb CHECKPOINT BUDGET_BYTES
//   worker CONTENDER CHECKPOINT BUDGET_BYTES
//
// The last then reads turns from standard input, each "SEED BATCHES EXPONENT DIFFERENT_IDS
// THREADS", and answers each with "MEDIAN_US HIT_RATE PEAK_BYTES DIGEST".

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <string>
#include <thread>

#include <fmt/format.h>

#include "bench/spill/contender.h"
#include "shardwright/core/digest.h"
#include "shardwright/core/error.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/inference/quantize.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/inference/shard.h"
#include "shardwright/quant/cpu/pool_rows.h"
#include "shardwright/tests/support/zipf.h"

namespace shardwright::bench {

void pool(const Setup& setup, std::vector<const std::byte*>& rows, std::span<float> out) {
  const int64_t dim = setup.table.embedding_dim;
  const auto count = static_cast<int32_t>(rows.size());
  std::vector<BagSlot> bags;
  for (int64_t bag = 0; bag * setup.bag_length < count; ++bag) {
    bags.push_back({reinterpret_cast<std::byte*>(&out[bag * dim]),
                    static_cast<int32_t>((bag + 1) * setup.bag_length), 1});
  }
  const auto bag_count = static_cast<int32_t>(bags.size());
  bags.resize(bags.size() + kBagLookahead, bags.back());
  rows.resize(count + kRowLookahead, rows.back());
  const BagRun run{.rows = rows.data(),
                   .bags = bags.data(),
                   .end_row = count,
                   .bag_count = bag_count,
                   .type = setup.table.type(),
                   .output_type = ScalarType::kFloat32,
                   .column_end = static_cast<int32_t>(dim)};
  pool_rows({&run, 1});
}

namespace {

constexpr int64_t kBatchSize = 512;
constexpr int64_t kBagLength = 20;

class Ours final : public Contender {
 public:
  Ours(const Setup& setup, const Topology& topology, const FileOptions& files)
      : model_(shard_quant_model(setup.checkpoint,
                                 {.topology = topology, .runtime = {.threads = 1, .files = files}})
                   .model) {
    batch_.lengths = batch_.own(std::vector<int64_t>(kBatchSize, setup.bag_length));
    while (model_.stats().tables.front().unchecked_bytes > 0)
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }

  void look_up(const std::vector<int64_t>& ids, std::span<float> out) override {
    batch_.values = view_of(ids);
    const auto matrix =
        MutableTensorView::matrix(std::as_writable_bytes(out).data(), ScalarType::kFloat32,
                                  kBatchSize, std::ssize(out) / kBatchSize);
    model_.forward_into(batch_, {&matrix, 1});
  }
  TableStats stats() const override { return model_.stats().tables.front(); }

 private:
  const ShardedModel model_;
  Batch batch_{{"t"}};
};

std::unique_ptr<Contender> make_contender(const std::string& name, const Setup& setup) {
  const Topology spilling{.memory_bytes = {setup.budget_bytes}, .spill = Spill::kDisk};
  if (name == "io_uring") return std::make_unique<Ours>(setup, spilling, FileOptions{});
  if (name == "pread")
    return std::make_unique<Ours>(setup, spilling, FileOptions{.disk_reader = DiskReader::kPread});
  if (name == "memory" || name == "mapped")
    return std::make_unique<Ours>(setup, Topology{}, FileOptions{.mmap = name == "mapped"});
  if (name == "mmap" || name == "willneed") return make_mapping(setup, name == "willneed");
  if (name == "rocksdb") return make_rocksdb(setup);
  refuse("there is no contender {}", name);
}

int64_t peak_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  int64_t kib = 0;
  status >> kib;
  return kib * 1024;
}

void take_turns(Contender& contender, const TableConfig& table) {
  std::vector<int64_t> ids(kBatchSize * kBagLength);
  std::vector<float> out(kBatchSize * table.embedding_dim);
  uint64_t seed = 0;
  int64_t batches = 0;
  double exponent = 0;
  int threads = 0;
  for (int64_t different = 0; std::cin >> seed >> batches >> exponent >> different >> threads;) {
    contender.use_threads(threads);
    const Zipf zipf(different, exponent, table.rows());
    Random random(seed);
    const TableStats before = contender.stats();
    Digest digest;
    std::vector<double> times_us(batches);
    for (double& time_us : times_us) {
      for (int64_t& id : ids) id = zipf.draw(random);
      const auto start = std::chrono::steady_clock::now();
      contender.look_up(ids, out);
      time_us = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
                    .count();
      digest.add(std::as_bytes(std::span(out)));
    }
    std::ranges::sort(times_us);
    TableStats turn = contender.stats();
    turn.cache_hits -= before.cache_hits;
    turn.cache_misses -= before.cache_misses;
    fmt::print("{} {} {} {}\n", times_us[batches / 2], turn.hit_rate().value_or(0), peak_bytes(),
               digest.value());
    std::fflush(stdout);
  }
}

void run(const std::vector<std::string>& words) {
  if (words.at(1) == "write") {
    const Model model = complete_model({{{.tables = {{.name = "t",
                                                      .num_embeddings = std::stoll(words.at(3)),
                                                      .embedding_dim = std::stoll(words.at(4)),
                                                      .pooling_factors = {kBagLength}}}}}});
    quantize_checkpoint(model, RandomWeights(model, 1), words.at(2));
    return;
  }
  const Setup setup{words.at(2), read_config(words.at(2)).model.modules.at(0).tables.at(0),
                    kBagLength, std::stoll(words.at(3))};
  if (words.at(1) == "write-rocksdb") return write_rocksdb(setup);
  take_turns(*make_contender(words.at(1), setup), setup.table);
}

}  // namespace
}  // namespace shardwright::bench

int main(int argc, char** argv) {
  try {
    shardwright::bench::run({argv, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}
