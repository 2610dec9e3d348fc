// Why not a library's pool: Highway's hangs with several callers or after fork, and ends the
// process when a task throws; oneTBB's cannot be checked by ThreadSanitizer.

#include <unistd.h>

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
#include "shardwright/core/process_limits.h"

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

  bool has_tasks_left() const { return next_ < count_; }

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

// The worker threads of one process. A free worker joins the oldest job that has tasks left.
class Workers {
 public:
  explicit Workers(int count) {
    try {
      for (int i = 0; i < count; ++i) threads_.emplace_back([this] { serve(); });
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // The system allows no more threads. Fewer give the same answers.
    }
  }

  ~Workers() {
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
    Posting posting{job};
    {
      const std::lock_guard lock(mutex_);
      *link_to(nullptr) = &posting;
    }
    posted_.notify_all();
    job.work();
    const auto give_up = std::chrono::steady_clock::now() + kLongestSpin;
    while (posting.workers > 0 && std::chrono::steady_clock::now() < give_up) {
    }
    std::unique_lock lock(mutex_);
    *link_to(&posting) = posting.next;
    left_.wait(lock, [&] { return posting.workers == 0; });
  }

 private:
  // On the stack of the job's caller, so that posting a job allocates nothing.
  struct Posting {
    Job& job;
    std::atomic<int> workers = 0;  // The caller also watches it without the lock.
    Posting* next = nullptr;
  };

  Posting** link_to(const Posting* posting) {
    Posting** link = &first_;
    while (*link != posting) link = &(*link)->next;
    return link;
  }

  Posting* find_work() const {
    Posting* posting = first_;
    while (posting != nullptr && !posting->job.has_tasks_left()) posting = posting->next;
    return posting;
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (!stopping_) {
      Posting* posting = find_work();
      if (posting == nullptr) {
        posted_.wait(lock);
        continue;
      }
      ++posting->workers;
      lock.unlock();
      posting->job.work();
      lock.lock();
      if (--posting->workers == 0) left_.notify_all();
    }
  }

  const pid_t pid_ = getpid();
  std::mutex mutex_;  // Guards the two fields below, and the postings.
  Posting* first_ = nullptr;
  bool stopping_ = false;
  std::condition_variable posted_;
  std::condition_variable left_;
  std::vector<std::thread> threads_;
};

class ThreadPool final : public Executor {
 public:
  explicit ThreadPool(int threads) : threads_(threads) {}

  ~ThreadPool() override {
    Workers* workers = workers_;
    if (workers != nullptr && workers->is_of_this_process()) delete workers;
  }

  int concurrency() const override { return threads_; }

  void parallel_for(int64_t count, TaskRef task) override {
    Job job(count, task);
    if (count > 1 && threads_ > 1) {
      workers().run(job);
    } else {
      job.work();
    }
    job.rethrow();
  }

 private:
  // A forked child abandons its parent's workers: the threads are gone, and may have held its lock.
  Workers& workers() {
    Workers* current = workers_;
    if (current != nullptr && current->is_of_this_process()) return *current;
    auto fresh = std::make_unique<Workers>(threads_ - 1);
    return workers_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
  }

  const int threads_;
  std::atomic<Workers*> workers_ = nullptr;
};

}  // namespace

std::shared_ptr<Executor> make_thread_pool(int threads) {
  if (threads < 0 || threads > kMaxThreads) {
    refuse("threads is {}, but must be from 1 to {}, or 0 for one per CPU", threads, kMaxThreads);
  }
  return std::make_shared<ThreadPool>(threads == 0 ? usable_cpus() : threads);
}

}  // namespace shardwright
