// Tables on disk or mapped, in one process. tests/engine has every type, plan and way of serving.

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "shardwright/formats/safetensors.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/zipf.h"
#include "tests/sharding/stored_table.h"

namespace shardwright {
namespace {

class OnDisk : public StoredTable {};

TEST_F(OnDisk, CountsARowThatIsReadOnceAndHitsAfterwards) {
  write(20'000);
  const ShardedModel model = spilled(200'000);
  EXPECT_EQ(base_of(model, {5, 19'999, 5, 0}), 0);
  const ServingStats cold = model.stats();
  EXPECT_EQ(cold.tables[0].cache_misses, 3);
  EXPECT_EQ(cold.tables[0].cache_hits, 1);
  EXPECT_EQ(cold.tables[0].spilled_bytes, 20'000 * kRowBytes);
  EXPECT_EQ(cold.bytes, 200'000);
  EXPECT_EQ(base_of(model, {0, 5, 19'999}), 0);
  EXPECT_EQ(model.stats().since(cold).tables[0].hit_rate(), 1);
}

TEST_F(OnDisk, ABatchMayNeedFarMoreRowsThanTheCacheAndTheBuffersHold) {
  write(150'000);
  Ids ids = ids_from(0, 150'000);
  for (int64_t& id : ids) id = id * 7919 % 150'000;
  for (const int threads : {1, 3}) EXPECT_EQ(base_of(spilled(50'000, {}, threads), ids), 0);

  const Outputs one_bag = spilled(50'000).forward(make_batch({{"t", {ids_from(0, 5000)}}}));
  EXPECT_EQ(float_at(one_bag.matrices[0].values.view, 0, kDim - 1), 4999 * 2500);
}

TEST_F(OnDisk, AnUpdateOutlivesEviction) {
  write(20'000);
  const ShardedModel model = spilled(30'000);
  EXPECT_EQ(base_of(model, ids_from(0, 50)), 0);
  update(model, ids_from(0, 100), 7);
  for (int pass = 0; pass < 3; ++pass) {
    EXPECT_EQ(base_of(model, ids_from(0, 100)), 7);
    for (int i = 0; i < 20; ++i) EXPECT_EQ(base_of(model, ids_from(100 + pass * 1000, 1000)), 0);
  }
  EXPECT_GE(model.stats().tables[0].updated_bytes, 100 * kRowBytes);
}

TEST_F(OnDisk, UpdatesPastTheLimitAreRefusedAndChangeNothing) {
  write(200'000);
  const ShardedModel model = spilled(1'000'000);
  update(model, ids_from(0, 170'000), 1);
  EXPECT_MENTIONS(outage([&] { update(model, ids_from(160'000, 40'000), 2); }),
                  "table 't' in 'ebc': with this update");
  EXPECT_EQ(base_of(model, ids_from(160'000, 10'000)), 1);
  EXPECT_EQ(base_of(model, ids_from(170'000, 30'000)), 0);
  update(model, ids_from(0, 170'000), 3);  // The same rows take no more room.
  EXPECT_EQ(base_of(model, ids_from(0, 100)), 3);
}

TEST_F(OnDisk, AReloadFitsInMemoryThatTheCacheFills) {
  write(20'000, 0, 1000);
  const ShardedModel model = spilled(600'000);
  ASSERT_TRUE(model.plan().tables[1].storage.empty());
  EXPECT_EQ(base_of(model, ids_from(0, 1000)), 0);

  write(20'000, 5, 1000);
  const auto stop = [](int64_t /*done*/, int64_t /*total*/) { refuse("stopped"); };
  EXPECT_EQ(refusal([&] { model.reload(path, {}, stop); }), "stopped");
  for (int i = 0; i < 3; ++i) EXPECT_EQ(base_of(model, ids_from(0, 1000)), 0);

  model.reload(path);
  EXPECT_EQ(base_of(model, ids_from(0, 1000)), 5);
  const int64_t misses = model.stats().tables[0].cache_misses;
  write(30'000, 6, 1000);
  model.reload(path);
  EXPECT_EQ(base_of(model, {999}), 6);
  EXPECT_EQ(model.stats().tables[0].cache_misses, misses + 1);
  EXPECT_EQ(base_of(model, {999}), 6);
  EXPECT_EQ(model.stats().tables[0].cache_misses, misses + 1);
}

TEST_F(OnDisk, RequestsSeeOneVersionWhileRowsAreEvictedUpdatedAndReloaded) {
  constexpr int64_t kRows = 3000;
  write(kRows);
  for (const DiskReader reader : {DiskReader::kIoUring, DiskReader::kPread}) {
    const ShardedModel model = spilled(20'000, {.disk_reader = reader}, 2);
    std::atomic<int64_t> answers = 0;
    std::vector<std::jthread> callers(3);
    for (size_t seed = 0; seed < callers.size(); ++seed) {
      callers[seed] = std::jthread([&, seed](const std::stop_token& stop) {
        Random random(seed);
        const Zipf zipf(kRows, 1.05);
        for (Ids ids(64); !stop.stop_requested(); ++answers) {
          for (int64_t& id : ids) id = zipf.draw(random);
          EXPECT_GE(base_of(model, ids), 0);
        }
      });
    }
    for (int change = 1; change <= 6; ++change) {
      for (const int64_t enough = answers + 60; answers < enough;) std::this_thread::yield();
      change % 2 == 1 ? update(model, ids_from(0, kRows), static_cast<float>(change))
                      : void(model.reload(path));
    }
  }
}

TEST_F(OnDisk, AForkedChildReadsBesideItsParent) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer cannot start threads after a fork";
#endif
  write(20'000);
  for (const DiskReader reader : {DiskReader::kIoUring, DiskReader::kPread}) {
    const ShardedModel model = spilled(30'000, {.disk_reader = reader});
    EXPECT_EQ(base_of(model, ids_from(0, 500)), 0);
    const pid_t child = fork();
    const bool is_right = base_of(model, ids_from(child == 0 ? 1000 : 10'000, 9000)) == 0;
    if (child == 0) _exit(is_right ? 0 : 1);
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_TRUE(is_right);
    EXPECT_EQ(status, 0);
  }
}

TEST_F(OnDisk, NeedsAQuantizedFile) {
  const Model model = complete_model({{{.tables = {{"t", 5000, 8}}}}});
  const ShardOptions spilling{{.memory_bytes = {20'000}, .spill = Spill::kDisk}};
  EXPECT_MENTIONS(
      refusal([&] { shard_quant_model(model, RandomWeights(model, 1), spilling); }),
      "table 't' in 'ebc' cannot spill to disk, because the random weights is not a file");
  SafetensorsWriter floats(
      path, {TensorSpec::of("ebc.embedding_bags.t.weight", ScalarType::kFloat32, {5000, 8})});
  floats.append("ebc.embedding_bags.t.weight", std::vector<std::byte>(size_t{5000} * 8 * 4));
  floats.commit();
  EXPECT_MENTIONS(refusal([&] { shard_quant_model(model, path, spilling); }),
                  "has it in float; write a checkpoint with `quantize`");
  EXPECT_MENTIONS(
      refusal([&] { shard_quant_model(model, path, {.runtime = {.files = {.mmap = true}}}); }),
      "cannot be mapped");
}

TEST_F(OnDisk, AMappedTableTakesNoMemoryOfItsOwn) {
  write(20'000);
  const ShardedModel model = mapped();
  update(model, {3}, 9);
  EXPECT_EQ(base_of(model, {3}), 9);
  EXPECT_EQ(base_of(model, ids_from(4, 19'996)), 0);
  const ServingStats stats = model.stats();
  EXPECT_EQ(stats.bytes, 0);
  EXPECT_EQ(stats.tables[0].mapped_bytes, 20'000 * kRowBytes);
  EXPECT_EQ(stats.tables[0].unchecked_bytes, 0);
  EXPECT_EQ(stats.disk_reader, "");
}

}  // namespace
}  // namespace shardwright
