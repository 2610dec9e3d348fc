#include "shardwright/server/runtime/scheduler.h"

#include <algorithm>
#include <utility>

#include "shardwright/core/text.h"

namespace shardwright::server {

Scheduler::Scheduler(const Options& options, std::function<void(Jobs&)> execute)
    : options_(options), execute_(std::move(execute)) {
  threads_.emplace_back([this] { expire(); });
  for (int worker = 0; worker < options.workers; ++worker)
    threads_.emplace_back([this] { work(); });
}

Scheduler::~Scheduler() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  has_work_.notify_all();
  has_earlier_expiry_.notify_all();
}

Status Scheduler::overloaded() const {
  return {Code::kOverloaded, fmt::format("the server is overloaded: its queue holds {}",
                                         counted(options_.queue, "request"))};
}

size_t Scheduler::queued() const {
  const std::lock_guard lock(mutex_);
  return queue_.size();
}

void Scheduler::require_room() const {
  if (std::cmp_greater_equal(queued(), options_.queue))
    throw RequestError(Code::kOverloaded, overloaded().message);
}

void Scheduler::submit(std::unique_ptr<Job> job) {
  std::unique_lock lock(mutex_);
  if (std::ssize(queue_) >= options_.queue) {
    lock.unlock();
    return job->refuse(overloaded());
  }
  const bool expires_first = job->deadline < next_expiry_;
  if (expires_first) next_expiry_ = job->deadline;
  queue_.push_back(std::move(job));
  lock.unlock();
  has_work_.notify_one();
  if (expires_first) has_earlier_expiry_.notify_one();
}

std::pair<size_t, Clock::time_point> Scheduler::next_batch() const {
  constexpr Clock::time_point kNow = Clock::time_point::min();
  Clock::time_point start = Clock::time_point::max();
  int64_t room = options_.batching.samples;
  for (size_t count = 0; count < queue_.size(); ++count) {
    const Job& job = *queue_[count];
    if (job.samples == 0 || job.samples > room) return {std::max<size_t>(count, 1), kNow};
    room -= job.samples;
    // Waiting for others takes at most half of a job's own time.
    start = std::min(
        start, job.queued + std::min(options_.batching.delay, (job.deadline - job.queued) / 2));
  }
  const bool can_grow = room > 0 && std::ssize(queue_) < options_.queue && !is_stopping_;
  return {queue_.size(), can_grow ? start : kNow};
}

void Scheduler::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [&] { return !queue_.empty() || is_stopping_; });
    if (queue_.empty()) return;
    const auto [count, start] = next_batch();
    if (start > Clock::now()) {
      has_work_.wait_until(lock, start);
      continue;
    }
    const auto end = queue_.begin() + static_cast<ptrdiff_t>(count);
    Jobs jobs(std::move_iterator(queue_.begin()), std::move_iterator(end));
    queue_.erase(queue_.begin(), end);
    if (!queue_.empty()) has_work_.notify_one();
    lock.unlock();
    execute_(jobs);
    jobs.clear();
    lock.lock();
  }
}

void Scheduler::expire() {
  std::unique_lock lock(mutex_);
  while (!is_stopping_) {
    const Clock::time_point now = Clock::now();
    if (now < next_expiry_) {
      // libstdc++ may convert the time to the system clock, where the largest overflows.
      has_earlier_expiry_.wait_until(lock, std::min(next_expiry_, now + std::chrono::hours(1)));
      continue;
    }
    Jobs late;
    next_expiry_ = Clock::time_point::max();
    for (std::unique_ptr<Job>& job : queue_) {
      if (job->deadline <= now) {
        late.push_back(std::move(job));
      } else {
        next_expiry_ = std::min(next_expiry_, job->deadline);
      }
    }
    std::erase(queue_, nullptr);
    if (!late.empty() && !queue_.empty()) has_work_.notify_one();
    lock.unlock();
    for (const auto& job : late)
      job->refuse({Code::kLate, "the request's deadline passed in the queue"});
    late.clear();
    lock.lock();
  }
}

}  // namespace shardwright::server
