// A bounded queue in order of arrival, and the workers that take batches from it.

#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "shardwright/server/protocol/status.h"
#include "shardwright/server/runtime/options.h"

namespace shardwright::server {

struct Job {
  virtual ~Job() = default;

  // For a job that will not be executed.
  virtual void refuse(const Status& status) = 0;

  Clock::time_point queued;
  Clock::time_point deadline;
  int64_t samples = 0;  // 0: it cannot share a batch.
};

// Any thread may call. Each job is either executed or refused, once.
class Scheduler {
 public:
  using Jobs = std::vector<std::unique_ptr<Job>>;

  struct Options {
    int workers = 1;
    int queue = 1;
    Batching batching;
  };

  // `execute` must not throw.
  Scheduler(const Options& options, std::function<void(Jobs&)> execute);
  // Executes what is queued first.
  ~Scheduler();

  // Throws if submit() would refuse a job now, so that the caller need not prepare one.
  void require_room() const;
  void submit(std::unique_ptr<Job> job);

  size_t queued() const;

 private:
  void work();
  void expire();
  // The next batch's jobs, and when it should start. Needs the lock, and a job.
  std::pair<size_t, Clock::time_point> next_batch() const;
  Status overloaded() const;

  const Options options_;
  const std::function<void(Jobs&)> execute_;

  mutable std::mutex mutex_;  // Guards the next three.
  std::deque<std::unique_ptr<Job>> queue_;
  Clock::time_point next_expiry_ = Clock::time_point::max();
  bool is_stopping_ = false;

  std::condition_variable has_work_;
  std::condition_variable has_earlier_expiry_;
  std::vector<std::jthread> threads_;
};

}  // namespace shardwright::server
