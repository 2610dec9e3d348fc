#include "shardwright/comm/threads/thread_group.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// A sender leaves views of its pieces here, and waits until each has been copied by its receiver.
struct Board {
  explicit Board(int world_size) : offered(world_size), gone(world_size) {}

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<std::vector<Bytes>> offered;  // By sender, then receiver. Empty between calls.
  std::vector<bool> gone;
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::shared_ptr<Board> board, int rank)
      : board_(std::move(board)), rank_(rank), world_size_(static_cast<int>(board_->gone.size())) {}

  ~ThreadTransport() override {
    const std::lock_guard lock(board_->mutex);
    leave();
  }

  int rank() const override { return rank_; }
  int world_size() const override { return world_size_; }

  void exchange(std::span<const Bytes> send, std::span<const MutableBytes> receive,
                Deadline deadline) override {
    std::vector<MutableBytes> wanted(receive.begin(), receive.end());
    std::unique_lock lock(board_->mutex);
    std::vector<Bytes>& own = board_->offered[rank_];
    own.assign(send.begin(), send.end());
    board_->changed.notify_all();
    try {
      while (true) {
        int awaited = -1;
        for (int peer = 0; peer < world_size_; ++peer) {
          take(peer, wanted[peer]);
          if (wanted[peer].empty() && own[peer].empty()) continue;
          if (board_->gone[peer]) fail(ErrorKind::kUnavailable, "lost contact with rank {}", peer);
          awaited = peer;
        }
        if (awaited < 0) break;
        if (Deadline::clock::now() >= deadline) {
          fail(ErrorKind::kUnavailable, "rank {} did not answer", awaited);
        }
        board_->changed.wait_until(lock, deadline);
      }
    } catch (...) {
      leave();
      throw;
    }
    own.clear();
  }

 private:
  void take(int sender, MutableBytes& wanted) {
    std::vector<Bytes>& offered = board_->offered[sender];
    if (wanted.empty() || offered.empty() || offered[rank_].empty()) return;
    if (offered[rank_].size() != wanted.size()) {
      fail(ErrorKind::kInternal, "rank {} sent {} bytes where {} were due", sender,
           offered[rank_].size(), wanted.size());
    }
    std::ranges::copy(std::exchange(offered[rank_], {}), std::exchange(wanted, {}).begin());
    board_->changed.notify_all();
  }

  void leave() {
    board_->offered[rank_].clear();
    board_->gone[rank_] = true;
    board_->changed.notify_all();
  }

  const std::shared_ptr<Board> board_;
  const int rank_;
  const int world_size_;
};

}  // namespace

std::vector<std::shared_ptr<Transport>> make_thread_group(int world_size) {
  if (world_size < 1) refuse("the world size is {}; it must be at least 1", world_size);
  const auto board = std::make_shared<Board>(world_size);
  std::vector<std::shared_ptr<Transport>> transports(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    transports[rank] = std::make_shared<ThreadTransport>(board, rank);
  }
  return transports;
}

}  // namespace shardwright
