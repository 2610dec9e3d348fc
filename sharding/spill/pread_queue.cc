#include <unistd.h>

#include <cerrno>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "shardwright/sharding/spill/read_queue.h"

namespace shardwright {
namespace {

// Each has one read under way, so this is the depth that the disk sees.
constexpr int kThreads = 32;

// Where a queue's results arrive.
struct Inbox {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<ReadQueue::Result> results;
};

struct Job {
  ReadQueue::Read read;
  std::byte* out = nullptr;
  std::shared_ptr<Inbox> inbox;

  void run() const {
    int64_t bytes = 0;
    do {
      bytes = pread(read.descriptor, out, read.bytes, read.offset);
    } while (bytes < 0 && errno == EINTR);
    if (bytes < 0) bytes = -errno;
    const std::lock_guard lock(inbox->mutex);
    inbox->results.push_back({read.buffer, bytes});
    inbox->changed.notify_one();
  }
};

struct Jobs {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Job> waiting;
  bool has_ended = false;

  void work() {
    while (true) {
      std::unique_lock lock(mutex);
      changed.wait(lock, [&] { return has_ended || !waiting.empty(); });
      if (has_ended) return;
      const Job job = std::move(waiting.front());
      waiting.pop_front();
      lock.unlock();
      job.run();
    }
  }
};

}  // namespace

// The threads are never joined, because one may be waiting for a disk that gives no answer.
class PreadThreads {
 public:
  PreadThreads() = default;
  PreadThreads(const PreadThreads&) = delete;
  PreadThreads& operator=(const PreadThreads&) = delete;
  ~PreadThreads() {
    const std::lock_guard lock(jobs_->mutex);
    jobs_->has_ended = true;
    jobs_->changed.notify_all();
  }

  void add_thread() const { std::thread(&Jobs::work, jobs_).detach(); }

  void submit(std::vector<Job>& jobs) const {
    if (jobs.empty()) return;
    {
      const std::lock_guard lock(jobs_->mutex);
      jobs_->waiting.insert(jobs_->waiting.end(), jobs.begin(), jobs.end());
    }
    for (size_t i = 0; i < jobs.size(); ++i) jobs_->changed.notify_one();
    jobs.clear();
  }

 private:
  const std::shared_ptr<Jobs> jobs_ = std::make_shared<Jobs>();
};

namespace {

class PreadQueue final : public ReadQueue {
 public:
  explicit PreadQueue(std::shared_ptr<PreadThreads> threads) : threads_(std::move(threads)) {
    inbox_->results.reserve(kDepth);  // So that the threads allocate nothing.
  }

 private:
  void queue(const Read& read) override { added_.push_back({read, buffer(read.buffer), inbox_}); }

  void submit_and_collect(std::vector<Result>& results, Deadline until) override {
    threads_->submit(added_);
    std::unique_lock lock(inbox_->mutex);
    if (Deadline::clock::now() < until) {
      inbox_->changed.wait_until(lock, until, [&] { return !inbox_->results.empty(); });
    }
    results = inbox_->results;
    inbox_->results.clear();
  }

  const std::shared_ptr<PreadThreads> threads_;
  const std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
  std::vector<Job> added_;
};

}  // namespace

std::shared_ptr<PreadThreads> start_pread_threads() {
  auto threads = std::make_shared<PreadThreads>();
  for (int i = 0; i < kThreads; ++i) threads->add_thread();
  return threads;
}

std::unique_ptr<ReadQueue> make_pread_queue(std::shared_ptr<PreadThreads> threads) {
  return std::make_unique<PreadQueue>(std::move(threads));
}

}  // namespace shardwright
