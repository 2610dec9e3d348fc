#include <liburing.h>

#include <cerrno>
#include <system_error>

#include "shardwright/core/error.h"
#include "shardwright/sharding/spill/read_queue.h"

namespace shardwright {
namespace {

class UringQueue final : public ReadQueue {
 public:
  UringQueue() : is_open_(io_uring_queue_init(kDepth, &ring_, 0) == 0) {}
  UringQueue(const UringQueue&) = delete;
  UringQueue& operator=(const UringQueue&) = delete;
  ~UringQueue() override {
    if (is_open_) io_uring_queue_exit(&ring_);
  }

  // Without this feature a wait with a timeout would take an entry of the ring.
  bool is_usable() const { return is_open_ && (ring_.features & IORING_FEAT_EXT_ARG) != 0; }

 private:
  void queue(const Read& read) override {
    io_uring_sqe* const entry = io_uring_get_sqe(&ring_);
    io_uring_prep_read(entry, read.descriptor, buffer(read.buffer),
                       static_cast<unsigned>(read.bytes), read.offset);
    io_uring_sqe_set_data64(entry, read.buffer);
  }

  void submit_and_collect(std::vector<Result>& results, Deadline until) override {
    check(io_uring_submit(&ring_));
    for (collect(results); results.empty(); collect(results)) {
      const Deadline now = Deadline::clock::now();
      if (now >= until) return;
      const auto seconds = std::chrono::floor<std::chrono::seconds>(until - now);
      __kernel_timespec timeout{seconds.count(),
                                std::chrono::nanoseconds(until - now - seconds).count()};
      io_uring_cqe* first = nullptr;
      check(io_uring_submit_and_wait_timeout(&ring_, &first, 1, &timeout, nullptr));
    }
  }

  void collect(std::vector<Result>& results) {
    for (io_uring_cqe* ended = nullptr; io_uring_peek_cqe(&ring_, &ended) == 0;) {
      results.push_back({static_cast<int>(io_uring_cqe_get_data64(ended)), ended->res});
      io_uring_cqe_seen(&ring_, ended);
    }
  }

  // After the errors that pass, the entries are still in the ring for the next call.
  static void check(int status) {
    if (status >= 0 || status == -ETIME || status == -EINTR || status == -EAGAIN) return;
    fail(ErrorKind::kUnavailable, "io_uring failed: {}", std::generic_category().message(-status));
  }

  io_uring ring_{};
  const bool is_open_;
};

}  // namespace

std::unique_ptr<ReadQueue> make_uring_queue() {
  auto queue = std::make_unique<UringQueue>();
  return queue->is_usable() ? std::move(queue) : nullptr;
}

}  // namespace shardwright
