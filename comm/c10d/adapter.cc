#include "shardwright/comm/c10d/adapter.h"

#include <algorithm>
#include <future>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "shardwright/comm/c10d/nccl.h"
#include "shardwright/comm/c10d/store.h"
#include "shardwright/comm/round.h"
#include "shardwright/comm/sockets.h"
#include "shardwright/core/error.h"

namespace shardwright {
namespace {

using std::chrono::milliseconds;

// Keeps our messages apart from the caller's own on a shared Gloo group. NCCL has no tags.
constexpr int kTag = 0x5357;

c10::Device to_torch(DeviceId device) {
  if (device.type == DeviceType::kCpu) return c10::kCPU;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(device.index)};
}

at::Tensor borrow(const TensorView& view) {
  constexpr std::array kTypes = {at::kByte,     at::kInt,   at::kLong,  at::kHalf,
                                 at::kBFloat16, at::kFloat, at::kDouble};
  const c10::Device device = to_torch(view.device);
  return at::for_blob(const_cast<std::byte*>(view.data), view.sizes)
      .strides(at::IntArrayRef(view.strides))
      .options(at::TensorOptions(kTypes.at(static_cast<size_t>(view.type))).device(device))
      .target_device(device)
      .make_tensor();
}

// Never 0, which c10d takes for "no limit".
milliseconds time_left(Deadline deadline) {
  return std::max(std::chrono::ceil<milliseconds>(deadline - Deadline::clock::now()),
                  milliseconds(1));
}

// NCCL's wait() sleeps a millisecond between looks, which is longer than most exchanges take. At
// its timeout, counted from the work's start, it aborts the communicator and throws.
void wait_for(c10d::Work& work, DeviceId device, Deadline deadline) {
  const milliseconds timeout = time_left(deadline);
  if (device.type == DeviceType::kCuda) {
    const Deadline impatient = Deadline::clock::now() + std::min(timeout, milliseconds(10));
    while (!work.isCompleted() && Deadline::clock::now() < impatient) std::this_thread::yield();
  }
  work.wait(timeout);
}

// c10d's message without its source position, advice and backtrace.
std::string_view gist(const std::exception& error) {
  std::string_view text = error.what();
  text = text.substr(0, std::min(text.find('\n'), text.find(". This is typically")));
  if (const size_t end = text.find("] "); text.starts_with('[') && end != text.npos) {
    text.remove_prefix(end + 2);
  }
  return text;
}

// Runs `call`, and says who is to blame if it throws. A `peer` below 0 is not known.
template <typename Call>
void with_peer(int peer, Deadline deadline, const Call& call) {
  try {
    call();
  } catch (const std::exception& error) {
    const std::string who = peer < 0 ? "a rank" : "rank " + std::to_string(peer);
    if (Deadline::clock::now() >= deadline) fail(ErrorKind::kUnavailable, "{} did not answer", who);
    fail(ErrorKind::kUnavailable, "lost contact with {} ({})", who, gist(error));
  }
}

// Exchanges are made of sends and receives, not alltoall_base: that would need all pieces in one
// buffer, would wait for ranks that have nothing to say, and could not tell which rank is missing.
class C10dTransport final : public Transport {
 public:
  C10dTransport(c10::intrusive_ptr<c10d::Backend> backend, DeviceId device, bool sends_to_self)
      : backend_(std::move(backend)), device_(device), sends_to_self_(sends_to_self) {
    survive_lost_connections();
  }

  int rank() const override { return backend_->getRank(); }
  int world_size() const override { return backend_->getSize(); }
  DeviceId device() const override { return device_; }
  bool joins_processes() const override { return true; }

  void exchange(std::span<const Bytes> send, std::span<const MutableBytes> receive,
                Deadline deadline) override {
    // c10d's own threads may write to our tensors, which they could not in inference mode.
    const c10::InferenceMode ordinary_tensors(false);
    // Or ending a batch of sends would create a context on whichever GPU is current.
    const c10::DeviceGuard on_device(to_torch(device_));
    const int ranks = world_size();
    const int own = rank();
    // Dropping a Gloo work withdraws its buffer, so none is written after a throw.
    std::vector<std::pair<int, c10::intrusive_ptr<c10d::Work>>> works;
    // NCCL would run a lone send to its end before it starts the next call, and deadlock.
    // Asking supportsCoalescing() would not do: c10d's debugging wrapper says no, yet coalesces.
    const bool as_one = device_.type == DeviceType::kCuda;
    bool started = false;
    const auto start = [&](int peer, Bytes bytes, auto operation) {
      if (bytes.empty()) return;
      std::vector<at::Tensor> tensors = {borrow(as_vector(bytes))};
      with_peer(peer, deadline, [&] {
        if (as_one && !std::exchange(started, true)) backend_->startCoalescing();
        auto work = ((*backend_).*operation)(tensors, peer, kTag);
        if (!as_one) works.emplace_back(peer, std::move(work));
      });
    };
    const int first_step = sends_to_self_ ? 0 : 1;
    try {
      for (int step = first_step; step < ranks; ++step) {
        const int peer = (own + ranks - step) % ranks;
        start(peer, receive[peer], &c10d::Backend::recv);
      }
      for (int step = first_step; step < ranks; ++step) {
        const int peer = (own + step) % ranks;
        start(peer, send[peer], &c10d::Backend::send);
      }
    } catch (const Error&) {
      // NCCL keeps a thread's batch open until it is ended. give_up() will stop what that launches.
      if (started) error_of([&] { backend_->endCoalescing(); });
      throw;
    }
    if (started)
      with_peer(-1, deadline, [&] { works.emplace_back(-1, backend_->endCoalescing()); });
    for (const auto& [peer, work] : works) {
      with_peer(peer, deadline, [&] { wait_for(*work, device_, deadline); });
    }
    // Last, since a copy that threw would leave NCCL at work on the caller's memory.
    if (!sends_to_self_ && !send[own].empty()) copy(as_vector(send[own]), as_vector(receive[own]));
  }

  void all_reduce(const MutableTensorView& values, Deadline deadline) override {
    // Gloo's own all-reduce runs on another thread, where it cannot be called off, and applies its
    // timeout to each of its many steps. Two exchanges move the same bytes.
    if (device_.type == DeviceType::kCpu) return Transport::all_reduce(values, deadline);
    const c10::InferenceMode ordinary_tensors(false);
    std::vector<at::Tensor> tensors = {borrow(values)};
    with_peer(-1, deadline, [&] { wait_for(*backend_->allreduce(tensors), device_, deadline); });
  }

  // Closing NCCL in good order waits for the other ranks of the host.
  void give_up() noexcept override {
    error_of([&] { backend_->abort(); });
  }

  Memory allocate(int64_t bytes) override {
    if (device_.type == DeviceType::kCpu) return Transport::allocate(bytes);
    const c10::InferenceMode ordinary_tensors(false);
    const auto owner = std::make_shared<at::Tensor>(
        at::empty({bytes}, at::TensorOptions(at::kByte).device(to_torch(device_))));
    wait_for_stream();  // The allocator may hand out a block that the stream is still using.
    return {owner, static_cast<std::byte*>(owner->data_ptr())};
  }

  void copy(const TensorView& from, const MutableTensorView& to) override {
    // On the host ATen would start a thread pool of its own.
    if (device_.type == DeviceType::kCpu) return Transport::copy(from, to);
    const c10::InferenceMode ordinary_tensors(false);
    borrow(to).copy_(borrow(from));
    wait_for_stream();
  }

 private:
  void wait_for_stream() const {
    c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(to_torch(device_)).synchronize();
  }

  template <typename Byte>
  BasicTensorView<Byte> as_vector(std::span<Byte> bytes) const {
    auto view = BasicTensorView<Byte>::vector(bytes.data(), ScalarType::kUInt8, std::ssize(bytes));
    view.device = device_;
    return view;
  }

  const c10::intrusive_ptr<c10d::Backend> backend_;
  const DeviceId device_;
  const bool sends_to_self_;
};

// Closing NCCL in good order waits for the other ranks of the host, however long they take.
std::shared_ptr<Transport> dropped_within(milliseconds timeout, std::shared_ptr<Transport> owner) {
  Transport* const transport = owner.get();
  return {transport, [timeout, owner = std::move(owner)](Transport*) mutable {
            std::packaged_task drop([last = std::move(owner)]() mutable { last.reset(); });
            const std::future<void> dropped = drop.get_future();
            std::thread dropper(std::move(drop));
            dropped.wait_for(timeout) == std::future_status::ready ? dropper.join()
                                                                   : dropper.detach();
          }};
}

// On the caller's NCCL group, their messages could match ours, and its watchdog would end the
// process at a failure. So that is used only where no other can be made.
std::shared_ptr<Transport> cuda_transport_for(c10d::ProcessGroup& group, int gpu,
                                              milliseconds timeout) {
  const c10::intrusive_ptr<c10d::Backend> theirs = group.getBackend(c10::kCUDA);
  if (!has_nccl() || theirs->getBackendName() != "nccl" || !group.getStore()) {
    return make_transport(theirs, {DeviceType::kCuda, gpu});
  }
  C10dStore store(group.getStore());
  const Rendezvous at{.rank = group.getRank(), .world_size = group.getSize()};
  const std::string prefix =
      call_the_roll(store, at.rank, at.world_size, Deadline::clock::now() + timeout);
  return make_nccl_transport(store.under(prefix), at, gpu, timeout);
}

}  // namespace

std::shared_ptr<Transport> make_nccl_transport(const c10::intrusive_ptr<c10d::Store>& keys,
                                               const Rendezvous& rendezvous, int gpu,
                                               milliseconds timeout) {
  return dropped_within(timeout, make_transport(make_nccl_backend(keys, rendezvous, gpu, timeout),
                                                {DeviceType::kCuda, gpu}));
}

std::shared_ptr<Transport> make_transport(const c10::intrusive_ptr<c10d::Backend>& backend,
                                          DeviceId device, bool sends_to_self) {
  if (!backend) refuse("the c10d back end is null");
  return std::make_shared<C10dTransport>(backend, device, sends_to_self);
}

std::shared_ptr<Communicator> make_communicator(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                                                milliseconds timeout, int cuda_index) {
  if (!group) refuse("the process group is null");
  Backends backends;
  for (const c10::Device& device : group->getDeviceTypes()) {
    const c10::intrusive_ptr<c10d::Backend> backend = group->getBackend(device.type());
    if (device.is_cpu()) backends.cpu = make_transport(backend);
    // PyTorch lists Gloo for CUDA too, but Gloo cannot send or receive device memory.
    if (device.is_cuda() && backend->getBackendName() != "gloo") {
      const std::optional<at::Device> bound = group->getBoundDeviceId();
      const int usual = bound ? int{bound->index()} : cuda_index;
      backends.make_cuda = [group, usual, timeout](std::optional<int> gpu) {
        return cuda_transport_for(*group, gpu.value_or(usual), timeout);
      };
    }
  }
  if (!backends.cpu && backends.make_cuda) backends.cuda = backends.make_cuda(std::nullopt);
  // Headers go from every rank to every rank, so a first round that travels by NCCL connects them.
  return std::make_shared<Communicator>(std::move(backends), timeout);
}

}  // namespace shardwright
