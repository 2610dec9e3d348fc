// Checkpoints on disk: damaged, in several files, or changing while they are read or written.

#include <chrono>
#include <csignal>
#include <fstream>
#include <thread>

#include <gtest/gtest.h>

#include "shardwright/comm/communicator.h"
#include "shardwright/comm/threads/thread_group.h"
#include "shardwright/core/batch_ops.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/inference/quantize.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/inference/shard.h"
#include "shardwright/tests/support/checkpoint_edits.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/expect_unsharded.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/random_problem.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

namespace fs = std::filesystem;

// One of the kernel's counts for this thread, or -1.
int64_t io_count(std::string_view name) {
  std::ifstream counts("/proc/thread-self/io");
  std::string field;
  for (int64_t count = 0; counts >> field >> count;) {
    if (field == name) return count;
  }
  return -1;
}

int64_t bytes_read() { return io_count("rchar:"); }

// Two tables of 16 blocks, on two ranks.
class CheckpointFile : public testing::Test {
 protected:
  static constexpr int64_t kRows = 65'000;

  void SetUp() override { quantize_checkpoint(model, weights, path); }

  void expect_right(const ShardedModel& sharded) const {
    const Batch batch = make_batch({{"a", {{0}, {kRows - 1}}}, {"b", {{40'000}, {kRows - 1}}}});
    expect_unsharded(model, weights, batch, sharded.forward(batch));
  }

  // Does something to the file once the first chunk has been loaded.
  ShardedModel load_during(const std::function<void()>& change) {
    bool changed = false;
    options.runtime.load_progress = [&](int64_t, int64_t) {
      if (!std::exchange(changed, true)) change();
    };
    return shard_quant_model(path, options).model;
  }

  const ScratchFolder folder;
  const fs::path path = folder / "model";
  const Model model = complete_model({{{.tables = {{"a", kRows, 64}, {"b", kRows, 64}}}}});
  const RandomWeights weights{model, 1};
  ShardOptions options{.sharding_plan = ShardingPlan{{{"ebc", "a", ShardingType::kRowWise, {0, 1}},
                                                      {"ebc", "b", ShardingType::kTableWise, {1}}}},
                       .runtime = {.threads = 1}};
};
using CheckpointFileDeathTest = CheckpointFile;

TEST_F(CheckpointFile, AFlippedBitIsReportedByTable) {
  flip_bit_of_tensor(path, "ebc.embedding_bags.b.weight", 5000 * 80 + 9);
  const std::string message = refusal([&] { shard_quant_model(path, options); });
  EXPECT_MENTIONS(message, "table 'b' in 'ebc': ");
  EXPECT_MENTIONS(message, "fails its checksum in rows 4096 to 8191");
  // Nor does the damage get fresh checksums.
  EXPECT_EQ(refusal([&] { quantize_checkpoint(model, SafetensorsFile(path), folder / "copy"); }),
            message);

  quantize_checkpoint(model, weights, path, {.split = true});
  flip_bit_of_tensor(path, "ebc.embedding_bags.a.weight_qbias", 2 * kRows - 2);
  EXPECT_MENTIONS(refusal([&] { shard_quant_model(path, options); }), "table 'a' in 'ebc': ");
}

TEST_F(CheckpointFile, IsReadOnceAndEachRankReadsOnlyItsSlices) {
  if (bytes_read() < 0) GTEST_SKIP() << "this kernel does not count reads";
  for (const bool split : {false, true}) {
    quantize_checkpoint(model, weights, path, {.split = split});
    const int64_t before = bytes_read();
    const ShardedModel sharded = shard_quant_model(path, options).model;
    // A split file's scales and biases, 4 of a row's 68 bytes, are read twice.
    EXPECT_LE(bytes_read() - before, fs::file_size(path) * (split ? 1.07 : 1.01));
    expect_right(sharded);
  }

  quantize_checkpoint(model, weights, path);
  std::vector<std::jthread> ranks;
  for (const std::shared_ptr<Transport>& transport : make_thread_group(2)) {
    ranks.emplace_back([this, transport, rank = ranks.size()] {
      ShardOptions own = options;
      own.runtime.group.communicator = std::make_shared<Communicator>(Backends{transport});
      const int64_t before = bytes_read();
      const int64_t reads_before = io_count("syscr:");
      const ShardedModel sharded = shard_quant_model(path, own).model;
      const int64_t own_bytes = (rank == 0 ? kRows / 2 : kRows * 3 / 2) * 80;
      EXPECT_GE(bytes_read() - before, own_bytes);
      EXPECT_LE(bytes_read() - before, own_bytes + (512 << 10));
      EXPECT_LE(io_count("syscr:") - reads_before, own_bytes / (256 << 10) + 8)
          << "reads are large";
      expect_right(sharded);
    });
  }
}

TEST_F(CheckpointFile, TruncatedWhileLoadingIsAnError) {
  EXPECT_MENTIONS(refusal([&] { load_during([&] { fs::resize_file(path, 1000); }); }),
                  "was truncated while being read");
}

TEST_F(CheckpointFile, OverwrittenWhileLoadingIsAnErrorEvenIfItKeepsItsSizeAndTime) {
  quantize_checkpoint(model, RandomWeights(model, 2), folder / "newer");
  const std::string older = contents_of(path);
  const auto time = fs::last_write_time(path) - std::chrono::hours(1);
  for (const bool keeps_time : {false, true}) {
    fs::last_write_time(folder.write("model", older), time);
    const auto overwrite = [&] {
      folder.write("model", contents_of(folder / "newer"));
      if (keeps_time) fs::last_write_time(path, time);
    };
    EXPECT_MENTIONS(refusal([&] { load_during(overwrite); }),
                    keeps_time ? "fails its checksum" : "was changed while being read");
  }
}

TEST_F(CheckpointFile, RenamedOverWhileLoadingGivesTheOldVersionWhole) {
  expect_right(load_during([&] { quantize_checkpoint(model, RandomWeights(model, 2), path); }));
}

TEST_F(CheckpointFileDeathTest, AKillDuringQuantizeLeavesTheEarlierFile) {
  const std::string earlier = contents_of(path);
  const auto die_halfway = [](int64_t done, int64_t total) {
    if (done > total / 2) raise(SIGKILL);
  };
  EXPECT_EXIT(quantize_checkpoint(model, RandomWeights(model, 2), path,
                                  {.threads = 1, .progress = die_halfway}),
              testing::KilledBySignal(SIGKILL), "");
  EXPECT_TRUE(contents_of(path) == earlier);
}

TEST(SeveralFiles, ServeAndQuantizeAsOneDoes) {
  const ScratchFolder folder;
  for (int seed = 0; seed < 20 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Model model = draw_model(random);
    const RandomWeights weights(model, seed);
    const QuantizeOptions form{.split = seed % 2 == 0};
    quantize_checkpoint(model, weights, folder / "whole", form);
    const fs::path index = split_into_files(folder / "whole", 3);
    const Batch batch = draw_batch(model, random);
    const ShardOptions options{.sharding_plan = draw_plan(model, 3, random)};
    expect_unsharded(model, weights, batch, shard_quant_model(index, options).model.forward(batch));
    quantize_checkpoint(model, SafetensorsFile(index), folder / "joined", form);
    EXPECT_TRUE(contents_of(folder / "joined") == contents_of(folder / "whole"));
  }
}

}  // namespace
}  // namespace shardwright
