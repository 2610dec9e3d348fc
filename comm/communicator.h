// Collectives over a group of ranks, on views of memory.
//
// Every rank must make the same calls in the same order. Any thread may call; calls take turns.
// Views may have any strides, and contiguous ones are not copied. All views of one call lie on one
// device, which picks the back end.
//
// A wrong argument on any rank, sizes that disagree, or ranks in different calls make every rank
// throw ErrorKind::kInvalidInput before any data has moved, and the group stays usable. A rank that
// dies or does not answer within the timeout makes the others throw ErrorKind::kUnavailable, from
// that call, whose outputs are then unspecified, and at once from every later one.

#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "shardwright/comm/transport.h"
#include "shardwright/core/tensor_view.h"

namespace shardwright {

inline constexpr std::chrono::milliseconds kDefaultTimeout = std::chrono::seconds(60);

// One of them may be missing.
struct Backends {
  std::shared_ptr<Transport> cpu;
  std::shared_ptr<Transport> cuda;
  // Or, beside `cpu`: makes that on demand, for the given GPU or else this rank's usual one.
  std::function<std::shared_ptr<Transport>(std::optional<int> gpu)> make_cuda;
};

// What one rank has done so far. Bytes from a rank to itself do not count.
struct Traffic {
  int64_t rounds = 0;
  int64_t collectives = 0;  // Calls to a back end, headers included.
  int64_t bytes_sent = 0;
  int64_t bytes_received = 0;
};

class Communicator {
 public:
  // `timeout` bounds each call to a back end.
  explicit Communicator(Backends backends, std::chrono::milliseconds timeout = kDefaultTimeout);

  int rank() const { return control_->rank(); }
  int world_size() const { return control_->world_size(); }
  std::chrono::milliseconds timeout() const { return timeout_; }
  Traffic traffic() const;

  // Every rank calls this before buffers on GPUs are used; loading a model on GPUs does. It starts
  // the cuda back end, and returns its GPU. NCCL connects ranks when they first talk, and waits
  // without a timeout for any that has nothing to say, so here each pair exchanges a byte.
  DeviceId connect_gpu(std::optional<int> index = {});

  // Every rank calls this, as joining a group and loading a model do. Ranks of one host then move
  // host memory through shared memory, unless SHARDWRIGHT_SHARED_MEMORY is 0 on one of them.
  void connect_host();
  // The other ranks that this one reaches in that way.
  int ranks_in_shared_memory() const { return ranks_in_shared_memory_; }

  // Refuses a device that has no back end.
  Transport& backend_for(DeviceId device) const;

  // send[r] goes to rank r, and receive[r] comes from it. Pieces may have any sizes.
  void all_to_all(std::span<const TensorView> send, std::span<const MutableTensorView> receive);

  // Rank r receives the source's pieces[r]. The other ranks' `pieces` are not read.
  void scatter(std::span<const TensorView> pieces, const MutableTensorView& receive, int source);

  void broadcast(const MutableTensorView& values, int source);

  // receive[r] is rank r's `send`. Sizes may differ between ranks.
  void all_gather(const TensorView& send, std::span<const MutableTensorView> receive);

  // Sums in place. Every rank gets the same bits.
  void all_reduce(const MutableTensorView& values);

  void barrier();

 private:
  friend class Round;

  Backends backends_;  // `cuda` is set at most once, in a round.
  bool is_gpu_connected_ = false;
  const std::shared_ptr<Transport> control_;  // For headers, which lie in host memory.
  const std::chrono::milliseconds timeout_;
  std::shared_ptr<Transport> host_ = control_;  // Or shared memory in front of it. Set in a round.
  bool is_host_connected_ = false;
  int ranks_in_shared_memory_ = 0;

  std::mutex turn_;      // Held by a Round.
  std::string failure_;  // Why the group is broken, if it is.
  mutable std::mutex traffic_mutex_;
  Traffic traffic_;
};

// Refuses a timeout that is not between 1 ms and a week.
void check_timeout(std::chrono::milliseconds timeout);

}  // namespace shardwright
