// Eight threads send good and bad batches while another updates rows and reloads under new plans.
// Every answer must be the scalar reference's for one version that served during its call, and
// memory must not grow. SHARDWRIGHT_SOAK_SECONDS sets the length.

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <thread>

#include <fmt/format.h>
#include <gtest/gtest.h>

#include "shardwright/comm/communicator.h"
#include "shardwright/comm/threads/thread_group.h"
#include "shardwright/core/batch_ops.h"
#include "shardwright/inference/quantize.h"
#include "shardwright/inference/shard.h"
#include "shardwright/inference/verify.h"
#include "shardwright/tests/support/edited_weights.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/random_problem.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kCallers = 8;
constexpr int kRanks = 3;
constexpr int kPhases = 10;
constexpr int kWarmUpPhases = 3;
// The shards take over 2 MB, so keeping old versions breaks both. Over ten minutes, the first is
// broken by losing a byte in each request.
constexpr int64_t kMostHeapGrowth = int64_t{256} << 10;
constexpr int64_t kMostResidentGrowth = int64_t{16} << 20;

std::chrono::duration<double> length() {
  const char* seconds = std::getenv("SHARDWRIGHT_SOAK_SECONDS");
  return std::chrono::duration<double>(seconds == nullptr ? 3 : std::stod(seconds));
}

// All tables but the last are small, so that most updates change most answers.
Model soak_model() {
  return complete_model(
      {{{.tables = {{"movie", 40, 64, {"movie", "history"}},
                    {"genre", 12, 13, {"genre"}, Pooling::kMean, DataType::kInt4},
                    {.name = "tag",
                     .num_embeddings = 60,
                     .embedding_dim = 7,
                     .data_type = DataType::kInt2,
                     .is_weighted = true,
                     .num_embeddings_post_pruning = 20},
                    {"user", 20'000, 28, {"user"}, Pooling::kSum, DataType::kFp32}}},
        {"ec", ModuleKind::kSequence, {{"seen", 30, 9, {"history"}, {}, DataType::kFp16}}}}});
}

// Which weights each call may have seen. It knows only when changes were asked for and returned.
class History {
 public:
  struct Version {
    EditedWeights weights;
    std::shared_ptr<const Version> next;  // Set before that begins to be applied.
  };

  explicit History(const EditedWeights& first) : last_(std::make_shared<Version>(first)) {}

  std::shared_ptr<const Version> oldest_serving() {
    const std::lock_guard lock(mutex_);
    return last_;
  }

  // From `first` up to one that is being applied now.
  std::vector<std::shared_ptr<const Version>> since(std::shared_ptr<const Version> first) {
    const std::lock_guard lock(mutex_);
    std::vector<std::shared_ptr<const Version>> versions = {std::move(first)};
    while (versions.back()->next) versions.push_back(versions.back()->next);
    return versions;
  }

  void change(const EditedWeights& weights, const std::function<void()>& apply) {
    const auto next = std::make_shared<Version>(weights);
    std::unique_lock lock(mutex_);
    last_->next = next;
    lock.unlock();
    apply();
    lock.lock();
    last_ = next;
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<Version> last_;
};

struct Usage {
  int64_t heap_bytes = 0;
  int64_t resident_bytes = 0;

  static Usage now() {
    malloc_trim(0);
    const struct mallinfo2 heap = mallinfo2();
    int64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    return {static_cast<int64_t>(heap.uordblks + heap.hblkhd), pages * getpagesize()};
  }
};

class Soak : public testing::Test {
 protected:
  // Otherwise glibc keeps a varying few megabytes at the top of each thread's arena, out of the
  // reach of malloc_trim().
  Soak() { mallopt(M_TRIM_THRESHOLD, 128 << 10); }

  ShardedModel load(const std::shared_ptr<Communicator>& group = nullptr) const {
    Random own(0);
    const Serving serving = group ? Serving::kFrontEnd : Serving::kLocal;
    return shard_quant_model(model, RandomWeights(model, 0),
                             {.topology = {.world_size = kRanks, .serving = serving},
                              .sharding_plan = draw_plan(model, kRanks, own),
                              .runtime = {.threads = 2, .group = {group}}})
        .model;
  }

  void run(const ShardedModel& sharded, std::chrono::duration<double> time) {
    const ShardedModel regrouped = sharded.select({.dtype = ScalarType::kBFloat16});
    std::vector<Usage> usage;
    usage.reserve(kPhases);
    fmt::print("phase    answers   in doubt    refused   updates  reloads   heap (kB)  resident\n");
    for (int phase = 1; phase <= kPhases && !HasFailure(); ++phase) {
      {
        std::vector<std::jthread> callers;
        callers.reserve(kCallers);
        for (int i = 0; i < kCallers; ++i) {
          callers.emplace_back(
              [&, i, own = Random(random.bits())](const std::stop_token& token) mutable {
                do call(i % 2 == 0 ? sharded : regrouped, own);
                while (!token.stop_requested());
              });
        }
        const auto end = Clock::now() + time / kPhases;
        do change(sharded);
        while (Clock::now() < end && !HasFailure());
      }
      // Memory is compared in the same state: at rest, under one plan, with the same spare outputs.
      replace_spare_outputs(sharded);
      replace_spare_outputs(regrouped);
      Random same(0);
      reload(sharded, draw_plan(model, kRanks, same));
      // Each rank frees its old shards in its own time, but before it takes part in the next
      // change.
      const FloatRows none{list_tables(model)[0], {}, {}};
      sharded.update_rows(none.name(), view_of(none.ids), none.rows());
      usage.push_back(Usage::now());
      const ServingStats stats = sharded.stats();
      fmt::print("{:5} {:10} {:10} {:10} {:9} {:8} {:11} {:9}\n", phase, stats.requests,
                 in_doubt.load(), stats.failed_requests, stats.updates, stats.reloads,
                 usage.back().heap_bytes / 1000, usage.back().resident_bytes / 1000);
      std::fflush(stdout);
      EXPECT_EQ(stats.requests, answers);
      EXPECT_EQ(stats.failed_requests, refusals);
    }
    if (!HasFailure()) expect_flat(usage);
  }

  static void expect_flat([[maybe_unused]] const std::vector<Usage>& usage) {
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // They keep freed memory.
    const Usage warm = usage[kWarmUpPhases - 1];
    EXPECT_LE(usage.back().heap_bytes, warm.heap_bytes + kMostHeapGrowth);
    EXPECT_LE(usage.back().resident_bytes, warm.resident_bytes + kMostResidentGrowth);
#endif
  }

  // A model keeps the memory of two calls' outputs. Each of these is larger than any of a drawn
  // batch.
  void replace_spare_outputs(const ShardedModel& sharded) {
    constexpr size_t kSamples = 1280;
    const std::vector<std::vector<int64_t>> ones(kSamples, {1});
    const std::vector<std::vector<int64_t>> longer(kSamples, std::vector<int64_t>(20, 2));
    const Batch batch =
        make_batch({{"movie", ones},
                    {"history", longer},
                    {"genre", ones},
                    {"tag", ones, std::vector<std::vector<float>>(kSamples, {0.5F})},
                    {"user", ones}});
    const Outputs held = call_and_check(sharded, batch);
    call_and_check(sharded, batch);
  }

  void call(const ShardedModel& sharded, Random& own) {
    const Batch batch = draw_batch(model, own);
    if (own.chance(0.2)) return call_badly(sharded, batch, own);
    call_and_check(sharded, batch);
  }

  Outputs call_and_check(const ShardedModel& sharded, const Batch& batch) {
    std::shared_ptr<const History::Version> first = history.oldest_serving();
    Outputs outputs = sharded.forward(batch);
    const auto versions = history.since(std::move(first));
    ++answers;
    if (versions.size() > 1) ++in_doubt;
    Comparison comparison;
    for (const auto& version : versions) {
      comparison =
          compare_with_reference(model, version->weights, batch, outputs.named(), {}, reordered);
      if (comparison.not_identical + comparison.out_of_bound == 0) return outputs;
    }
    ADD_FAILURE() << "none of " << versions.size() << " versions fits: " << comparison.first_fault;
    return outputs;
  }

  void call_badly(const ShardedModel& sharded, Batch batch, Random& own) {
    const char* cause = "id 20000 is outside table 'user'";
    if (own.chance(0.3)) {
      *std::ranges::find(batch.keys, "genre") = "misspelt";
      cause = "no key 'genre'";
    } else {
      batch = make_batch({{"movie", {{1}}},
                          {"history", {{2, 3}}},
                          {"genre", {{}}},
                          {"tag", {{4}}, {{0.5F}}},
                          {"user", {{20'000}}}});
      if (own.chance(0.5)) {
        batch.lengths = batch.own(std::vector<int64_t>{1, 2, 0, 1, 9});
        cause = "its bags end at id 13";
      }
    }
    EXPECT_PRED_FORMAT2(testing::IsSubstring, cause, refusal([&] { sharded.forward(batch); }));
    ++refusals;
  }

  void change(const ShardedModel& sharded) {
    if (random.chance(0.04)) return reload(sharded, draw_plan(model, kRanks, random));
    FloatRows update = draw_rows(model, 30, random);
    const auto apply = [&] {
      sharded.update_rows(update.name(), view_of(update.ids), update.rows());
    };
    if (!update.ids.empty() && random.chance(0.1)) {
      if (random.chance(0.5)) {
        update.values.back() = NAN;
      } else {
        update.ids.back() = update.table.config->num_embeddings;
      }
      EXPECT_PRED_FORMAT2(testing::IsSubstring, update.table.label(), refusal(apply));
      return;
    }
    weights.edit(update);
    history.change(weights, apply);
    std::this_thread::sleep_for(std::chrono::microseconds(random.between(0, 2000)));
  }

  void reload(const ShardedModel& sharded, const ShardingPlan& plan) {
    weights = EditedWeights(model, random.bits());
    if (random.chance(0.3)) {
      EditedWeights spoilt = weights;
      spoilt.edit({list_tables(model)[3], {19'999}, std::vector<float>(28, NAN)});
      EXPECT_PRED_FORMAT2(testing::IsSubstring, "row 19999 has nan",
                          refusal([&] { sharded.reload(spoilt, plan); }));
    }
    if (random.chance(0.5)) return history.change(weights, [&] { sharded.reload(weights, plan); });
    quantize_checkpoint(model, weights, folder / "checkpoint", {.threads = 1});
    history.change(weights, [&] { sharded.reload(folder / "checkpoint", plan); });
  }

  const Model model = soak_model();
  const ScratchFolder folder;
  Random random{1};
  EditedWeights weights{model, 0};
  History history{weights};
  std::vector<bool> reordered;
  std::atomic<int64_t> answers = 0;
  std::atomic<int64_t> in_doubt = 0;  // Answers whose call overlapped a change.
  std::atomic<int64_t> refusals = 0;
};

TEST_F(Soak, InOneProcess) { run(load(), length()); }

TEST_F(Soak, BehindAFrontEnd) {
  reordered.assign(list_tables(model).size(), true);  // Any may be row-wise under some plan.
  const std::vector<std::shared_ptr<Transport>> transports = make_thread_group(kRanks);
  const auto join = [&](int rank) {
    return load(std::make_shared<Communicator>(Backends{transports[rank]}));
  };
  std::vector<std::jthread> servers;
  for (int rank = 1; rank < kRanks; ++rank) servers.emplace_back([&, rank] { join(rank).serve(); });
  run(join(0), length() / 4);
}

}  // namespace
}  // namespace shardwright
