#include "shardwright/server/runtime/scheduler.h"

#include <atomic>
#include <future>
#include <latch>

#include <gtest/gtest.h>

namespace shardwright::server {
namespace {

using namespace std::chrono_literals;

struct TestJob : Job {
  void refuse(const Status& status) override { outcome.set_value(status.code); }
  std::promise<Code> outcome;
};

std::future<Code> submit(Scheduler& scheduler, int64_t samples, Clock::duration timeout = 1h) {
  auto job = std::make_unique<TestJob>();
  job->queued = Clock::now();
  job->deadline = job->queued + timeout;
  job->samples = samples;
  std::future<Code> outcome = job->outcome.get_future();
  scheduler.submit(std::move(job));
  return outcome;
}

void answer(Scheduler::Jobs& jobs) {
  for (const auto& job : jobs) static_cast<TestJob&>(*job).outcome.set_value(Code::kOk);
}

TEST(Scheduler, BatchesKeepTheOrderAndTheSize) {
  std::vector<std::vector<int64_t>> batches;
  {
    Scheduler scheduler({1, 100, {8, 1h}}, [&](Scheduler::Jobs& jobs) {
      batches.emplace_back();
      for (const auto& job : jobs) batches.back().push_back(job->samples);
    });
    for (const int64_t samples : {3, 5, 4, 3, 2, 0, 9, 1, 1}) submit(scheduler, samples);
  }
  EXPECT_EQ(batches, (std::vector<std::vector<int64_t>>{{3, 5}, {4, 3}, {2}, {0}, {9}, {1, 1}}));
}

TEST(Scheduler, RefusesWhileItsWorkersAreBusy) {
  std::latch started(1);
  std::latch released(1);
  std::once_flag once;
  Scheduler scheduler({1, 2}, [&](Scheduler::Jobs& jobs) {
    std::call_once(once, [&] { started.count_down(); });
    released.wait();
    answer(jobs);
  });
  std::future<Code> running = submit(scheduler, 1);
  started.wait();
  std::future<Code> first = submit(scheduler, 1);
  EXPECT_EQ(submit(scheduler, 1, 1ms).get(), Code::kLate);
  std::future<Code> second = submit(scheduler, 1);
  EXPECT_THROW(scheduler.require_room(), RequestError);
  EXPECT_EQ(submit(scheduler, 1).get(), Code::kOverloaded);
  released.count_down();
  for (std::future<Code>* outcome : {&running, &first, &second})
    EXPECT_EQ(outcome->get(), Code::kOk);
}

TEST(Scheduler, EveryJobEndsOnce) {
  Scheduler scheduler({3, 8, {4, 50us}}, answer);
  std::atomic<int> answered = 0;
  std::vector<std::jthread> clients(12);
  for (std::jthread& client : clients) {
    client = std::jthread([&] {
      for (int job = 0; job < 200; ++job)
        answered += submit(scheduler, job % 5, job % 3 == 0 ? 20us : 1h).get() == Code::kOk ? 1 : 0;
    });
  }
  clients.clear();
  EXPECT_GT(answered, 0);
  EXPECT_EQ(scheduler.queued(), 0);
}

}  // namespace
}  // namespace shardwright::server
