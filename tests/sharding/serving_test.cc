// Threads, fork and allocation.

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <future>
#include <latch>
#include <new>
#include <stdexcept>
#include <thread>

#include <gtest/gtest.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/tests/support/errors.h"
#include "tests/sharding/counting_tables.h"

namespace {
std::atomic<int64_t> allocations = 0;
}  // namespace

void* operator new(size_t bytes) {
  ++allocations;
  void* block = std::malloc(bytes + 1);
  if (block == nullptr) throw std::bad_alloc();
  return block;
}
void* operator new(size_t bytes, const std::nothrow_t& /*unused*/) noexcept {
  ++allocations;
  return std::malloc(bytes + 1);
}
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, size_t /*bytes*/) noexcept { std::free(block); }

namespace shardwright {
namespace {

// Large enough to be shared among threads, and for its output to be pooled.
constexpr int kSamples = 3000;

Batch batch_of(int64_t id) { return make_batch({{"t", {kSamples, {id, id, id, id}}}}); }

bool answers(const ShardedModel& model, int64_t id) {
  return rows_of(model.forward(batch_of(id)).at("t").values) ==
         Rows(kSamples, counting(static_cast<float>(400 * id), 16, 4));
}

ShardedModel threaded_model() {
  return load_counting_tables({{"t", 8, 16}}, {every_layout("t")[1]}, {.threads = 3});
}

TEST(Serving, ManyThreadsMixGoodAndBadBatches) {
  const ShardedModel model = threaded_model();
  std::vector<std::jthread> callers;
  callers.reserve(6);
  for (int64_t id = 0; id < 6; ++id) {
    callers.emplace_back([&model, id] {
      for (int call = 0; call < 10; ++call) {
        EXPECT_TRUE(answers(model, id));
        EXPECT_TRUE(refusal([&] {
                      model.forward(batch_of(8 + id));
                    }).starts_with("feature 't', sample 0: id " + std::to_string(8 + id)));
      }
    });
  }
}

TEST(Serving, AnOutputIsNotReusedWhileItIsHeldAndOutlivesTheModel) {
  std::optional<ShardedModel> model = threaded_model();
  const Outputs held = model->forward(batch_of(1));
  for (int64_t id = 2; id < 8; ++id) EXPECT_TRUE(answers(*model, id));
  model.reset();
  EXPECT_TRUE(rows_of(held.at("t").values) == Rows(kSamples, counting(400, 16, 4)));
}

TEST(Serving, ASteadyCallIntoABufferAllocatesNothing) {
  const ShardedModel model = threaded_model();
  const Batch batch =
      broadcast_requests(make_batch({{"t", {kSamples / 2, {1, 2}}}}), std::vector<std::string>{"t"},
                         std::vector<int64_t>(kSamples / 2, 2));
  const Batch plain = batch_of(1);
  const Tensor out = Tensor::matrix(ScalarType::kFloat32, kSamples, 16);
  const int64_t at_start = allocations;
  model.forward_into(batch, {&out.view, 1});
  const int64_t when_warm = allocations;
  EXPECT_GT(when_warm, at_start);
  model.forward_into(plain, {&out.view, 1});
  model.forward_into(batch, {&out.view, 1});
  EXPECT_EQ(allocations, when_warm);
}

TEST(Serving, AForkedChildServesAndExits) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer does not allow threads after fork";
#endif
  std::optional<ShardedModel> model = threaded_model();
  ASSERT_TRUE(answers(*model, 1));
  const pid_t child = fork();
  if (child == 0) {
    const bool right = answers(*model, 2);
    model.reset();
    _exit(right ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(answers(*model, 3));
}

TEST(ThreadPool, RunsTasksAtOnceAndEachOnlyOnce) {
  const std::shared_ptr<Executor> pool = make_thread_pool(3);
  std::latch all_running(3);
  pool->parallel_for(3, [&](int64_t) { all_running.arrive_and_wait(); });
  std::vector<std::atomic<int>> runs(400);
  pool->parallel_for(20, [&](int64_t outer) {
    pool->parallel_for(20, [&](int64_t inner) { ++runs[outer * 20 + inner]; });
  });
  for (const std::atomic<int>& count : runs) EXPECT_EQ(count, 1);
}

// As a reload is one long job, which may start while a request has the workers.
TEST(ThreadPool, WorkersJoinAJobThatStartedWhileTheyWereBusy) {
  const std::shared_ptr<Executor> pool = make_thread_pool(2);
  std::latch first_has_all(3);
  std::latch second_has_begun(1);
  const std::jthread first([&] {
    pool->parallel_for(2, [&](int64_t) {
      first_has_all.count_down();
      second_has_begun.wait();
    });
  });
  first_has_all.arrive_and_wait();
  std::promise<void> helped;
  const std::future<void> help = helped.get_future();
  pool->parallel_for(2, [&](int64_t index) {
    if (index == 1) return helped.set_value();
    second_has_begun.count_down();
    EXPECT_EQ(help.wait_for(std::chrono::seconds(20)), std::future_status::ready);
  });
}

TEST(ThreadPool, TheLowestFailingTaskThrowsToTheCaller) {
  const std::shared_ptr<Executor> pool = make_thread_pool(4);
  for (int trial = 0; trial < 50; ++trial) {
    EXPECT_EQ(refusal([&] {
                pool->parallel_for(100, [](int64_t index) {
                  if (index >= 7) refuse("task {}", index);
                });
              }),
              "task 7");
  }
}

}  // namespace
}  // namespace shardwright
