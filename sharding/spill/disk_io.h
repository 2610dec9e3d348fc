// How one version of a model reads from disk: its descriptors, and the queues that lookups borrow.

#pragma once

#include <map>
#include <memory>
#include <vector>

#include "shardwright/core/fork.h"
#include "shardwright/core/weight_source.h"
#include "shardwright/sharding/spill/read_queue.h"
#include "shardwright/sharding/types/runtime_options.h"

namespace shardwright {

class DiskIo {
 public:
  explicit DiskIo(const FileOptions& options);
  DiskIo(const DiskIo&) = delete;
  DiskIo& operator=(const DiskIo&) = delete;
  ~DiskIo();

  // A descriptor for reads through a queue, with O_DIRECT if the file system allows. All files are
  // opened before any thread calls the rest.
  int open(const std::shared_ptr<const OpenFile>& file);

  DiskReader reader() const { return reader_; }
  bool is_direct() const { return is_direct_; }
  std::chrono::milliseconds read_timeout() const { return read_timeout_; }

  // Throws if so many lookups have left reads behind that the disk must have stopped.
  std::unique_ptr<ReadQueue> borrow();
  // A queue with reads under way is lent again once they have ended.
  void give_back(std::unique_ptr<ReadQueue> queue);

 private:
  struct Queues {
    std::vector<std::unique_ptr<ReadQueue>> idle;
    std::vector<std::unique_ptr<ReadQueue>> busy;
    std::shared_ptr<PreadThreads> threads;
  };

  void reclaim();

  DiskReader reader_;
  bool is_direct_ = true;
  const std::chrono::milliseconds read_timeout_;
  std::map<std::shared_ptr<const OpenFile>, int> descriptors_;

  ForkSafeMutex mutex_;
  std::unique_ptr<Queues> queues_ = std::make_unique<Queues>();
  const ForkHandler fork_handler_;
};

}  // namespace shardwright
