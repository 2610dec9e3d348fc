// Why not a library's pool: Highway's hangs with several callers or after fork, and ends the
// process when a task throws; oneTBB's cannot be checked by ThreadSanitizer.

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "shardwright/core/error.h"
#include "shardwright/core/executor.h"

namespace shardwright {
namespace {

constexpr int kMaxThreads = 4096;
// A caller that has run out of tasks watches the workers this long before it sleeps, which is about
// what being woken would cost it. Workers never spin.
constexpr std::chrono::microseconds kLongestSpin{50};

// One parallel_for. Threads claim its indices in order.
class Job {
 public:
  Job(int64_t count, TaskRef task) : count_(count), task_(task) {}

  void work() noexcept {
    for (int64_t index = next_++; index < count_; index = next_++) {
      try {
        task_(index);
      } catch (...) {
        next_ = count_;
        const std::lock_guard lock(failure_mutex_);
        if (!failure_ || index < failed_index_) {
          failure_ = std::current_exception();
          failed_index_ = index;
        }
      }
    }
  }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  const int64_t count_;
  const TaskRef task_;
  std::atomic<int64_t> next_ = 0;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  int64_t failed_index_ = 0;
};

// The worker threads of one process.
class Crew {
 public:
  explicit Crew(int workers) {
    try {
      for (int i = 0; i < workers; ++i) threads_.emplace_back([this] { serve(); });
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // The system allows no more threads. Fewer give the same answers.
    }
  }

  ~Crew() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    posted_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  bool is_of_this_process() const { return pid_ == getpid(); }

  // The caller works too, and waits only for workers that joined in: one that is slow to wake, or
  // has no CPU, delays nobody.
  void run(Job& job) {
    if (busy_.exchange(true)) return job.work();
    {
      const std::lock_guard lock(mutex_);
      job_ = &job;
    }
    posted_.notify_all();
    job.work();
    const auto give_up = std::chrono::steady_clock::now() + kLongestSpin;
    while (working_ > 0 && std::chrono::steady_clock::now() < give_up) {
    }
    std::unique_lock lock(mutex_);
    job_ = nullptr;
    left_.wait(lock, [this] { return working_ == 0; });
    busy_ = false;
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      posted_.wait(lock, [this] { return stopping_ || job_ != nullptr; });
      if (stopping_) return;
      Job* job = job_;
      ++working_;
      lock.unlock();
      job->work();
      lock.lock();
      job_ = nullptr;  // Every index has been claimed.
      if (--working_ == 0) left_.notify_one();
    }
  }

  const pid_t pid_ = getpid();
  std::atomic<bool> busy_ = false;
  std::mutex mutex_;  // Guards the three fields below.
  Job* job_ = nullptr;
  std::atomic<int> working_ = 0;  // The caller also watches it without the lock.
  bool stopping_ = false;
  std::condition_variable posted_;
  std::condition_variable left_;
  std::vector<std::thread> threads_;
};

class ThreadPool final : public Executor {
 public:
  explicit ThreadPool(int threads) : threads_(threads) {}

  ~ThreadPool() override {
    Crew* crew = crew_;
    if (crew != nullptr && crew->is_of_this_process()) delete crew;
  }

  int concurrency() const override { return threads_; }

  void parallel_for(int64_t count, TaskRef task) override {
    Job job(count, task);
    if (count > 1 && threads_ > 1) {
      crew().run(job);
    } else {
      job.work();
    }
    job.rethrow();
  }

 private:
  // A forked child abandons its parent's crew: the threads are gone, and may have held its lock.
  Crew& crew() {
    Crew* current = crew_;
    if (current != nullptr && current->is_of_this_process()) return *current;
    auto fresh = std::make_unique<Crew>(threads_ - 1);
    return crew_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
  }

  const int threads_;
  std::atomic<Crew*> crew_ = nullptr;
};

int usable_cpus() {
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof(cpus), &cpus) == 0) return CPU_COUNT(&cpus);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

}  // namespace

std::shared_ptr<Executor> make_thread_pool(int threads) {
  if (threads < 0 || threads > kMaxThreads) {
    refuse("threads is {}, but must be from 1 to {}, or 0 for one per CPU", threads, kMaxThreads);
  }
  return std::make_shared<ThreadPool>(threads == 0 ? usable_cpus() : threads);
}

}  // namespace shardwright
