#include "shardwright/comm/communicator.h"

#include <algorithm>
#include <cstdlib>
#include <future>
#include <optional>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "shardwright/comm/packing.h"
#include "shardwright/comm/round.h"
#include "shardwright/comm/shared_memory.h"
#include "shardwright/core/error.h"
#include "shardwright/core/random.h"

namespace shardwright {
namespace {

// What two ranks must agree on about a piece. Empty pieces are all alike.
struct Shape {
  int64_t type = 0;
  int64_t device = 0;
  int64_t rows = 0;
  int64_t columns = 0;

  bool operator==(const Shape&) const = default;
};

Shape shape_of(const TensorView& view) {
  if (view.size() == 0) return {};
  return {static_cast<int64_t>(view.type), static_cast<int64_t>(view.device.type), view.rows(),
          view.columns()};
}

std::string describe(const Shape& shape) {
  if (shape.rows == 0) return "nothing";
  const std::array sizes = {shape.rows, shape.columns};
  return fmt::format("{} on {}",
                     describe_tensor(static_cast<ScalarType>(shape.type),
                                     std::span(sizes).first(shape.columns == 1 ? 1 : 2)),
                     static_cast<DeviceType>(shape.device));
}

uint64_t mark(int from, int to, const Shape& shape) {
  Random hash = Random(from).fork(to).fork(shape.type).fork(shape.device);
  return hash.fork(shape.rows).fork(shape.columns).bits();
}

// The payload of a collective.
struct Offer {
  Shape piece;  // What the sender has for the receiver.
  int64_t source = 0;
  // The marks of all that the sender sends, less those of all that it expects. Over the ranks they
  // cancel if every pair agrees, so each rank learns of a mismatch between any two.
  uint64_t balance = 0;
  std::array<int64_t, 2> unused = {};
};

// Runs `body`, and gives what it refuses the name of the operation.
template <typename Body>
std::exception_ptr error_in(std::string_view operation, const Body& body) {
  return error_of([&] {
    try {
      body();
    } catch (const Error& error) {
      fail(error.kind(), "{}: {}", operation, error.what());
    }
  });
}

struct Pieces {
  std::vector<TensorView> send;
  std::vector<MutableTensorView> receive;
};

// Every collective but all-reduce. `lay_out` checks the arguments and fills in the pieces.
template <typename LayOut>
void move_pieces(Communicator& group, std::string_view operation, int source,
                 const LayOut& lay_out) {
  const int ranks = group.world_size();
  const int rank = group.rank();
  Round round(group, operation);
  Pieces pieces{std::vector<TensorView>(ranks), std::vector<MutableTensorView>(ranks)};
  std::optional<Packing> packing;
  const std::exception_ptr error = error_in(operation, [&] {
    if (source < 0 || source >= ranks) {
      refuse("the source is rank {}, but the ranks are 0 to {}", source, ranks - 1);
    }
    lay_out(pieces);
    packing.emplace(group, pieces.send, pieces.receive);
  });

  uint64_t balance = 0;
  for (int peer = 0; peer < ranks; ++peer) {
    balance += mark(rank, peer, shape_of(pieces.send[peer])) -
               mark(peer, rank, shape_of(pieces.receive[peer]));
  }
  std::vector<HeaderPayload> payloads(ranks);
  for (int peer = 0; peer < ranks; ++peer) {
    payloads[peer] =
        std::bit_cast<HeaderPayload>(Offer{shape_of(pieces.send[peer]), source, balance});
  }
  payloads = round.exchange_headers(payloads, error);

  balance = 0;
  for (int peer = 0; peer < ranks; ++peer) {
    const auto offer = std::bit_cast<Offer>(payloads[peer]);
    if (offer.source != source) {
      refuse("{}: rank {} names rank {} as the source, but rank {} names rank {}", operation, rank,
             source, peer, offer.source);
    }
    balance += offer.balance;
  }
  if (balance != 0) {
    round.exchange_headers(HeaderPayload{}, error_in(operation, [&] {
                             for (int peer = 0; peer < ranks; ++peer) {
                               const Shape sent = std::bit_cast<Offer>(payloads[peer]).piece;
                               const Shape expected = shape_of(pieces.receive[peer]);
                               if (sent == expected) continue;
                               refuse("rank {} sends {} to rank {}, which expects {}", peer,
                                      describe(sent), rank, describe(expected));
                             }
                           }));
  }
  round.exchange("data", packing->send(), packing->receive(), packing->device());
  packing->write_back();
}

template <typename View>
void take_one_per_rank(std::span<const View> given, std::string_view what, std::vector<View>& to) {
  if (given.size() != to.size()) {
    refuse("there are {} to {}, but the group has {}", counted(std::ssize(given), "piece"), what,
           counted(std::ssize(to), "rank"));
  }
  std::ranges::copy(given, to.begin());
}

std::shared_ptr<Transport> control_of(const Backends& backends) {
  const auto& [cpu, cuda, make_cuda] = backends;
  if (!cpu && !cuda) refuse("a communicator needs a back end");
  if ((cpu && cpu->device().type != DeviceType::kCpu) ||
      (cuda && cuda->device().type != DeviceType::kCuda)) {
    refuse("a back end was given for a device that it does not serve");
  }
  if (cpu && cuda && (cpu->rank() != cuda->rank() || cpu->world_size() != cuda->world_size())) {
    refuse("this is rank {} of {} on the cpu back end, but rank {} of {} on the cuda one",
           cpu->rank(), cpu->world_size(), cuda->rank(), cuda->world_size());
  }
  return cpu ? cpu : staged_through(cuda);
}

}  // namespace

void check_timeout(std::chrono::milliseconds timeout) {
  if (timeout.count() < 1 || timeout > std::chrono::weeks(1)) {
    refuse("the timeout is {} ms; it must be between 1 ms and a week", timeout.count());
  }
}

Communicator::Communicator(Backends backends, std::chrono::milliseconds timeout)
    : backends_(std::move(backends)), control_(control_of(backends_)), timeout_(timeout) {
  check_timeout(timeout);
}

Traffic Communicator::traffic() const {
  const std::lock_guard lock(traffic_mutex_);
  return traffic_;
}

DeviceId Communicator::connect_gpu(std::optional<int> index) {
  Round round(*this, "connect_gpu");
  round.exchange_headers(HeaderPayload{}, error_of([&] {
                           if (!backends_.cuda && backends_.make_cuda)
                             backends_.cuda = backends_.make_cuda(index);
                           const int own = backends_.cuda ? backends_.cuda->device().index : 0;
                           backend_for({DeviceType::kCuda, index.value_or(own)});
                         }));
  const DeviceId gpu = backends_.cuda->device();
  if (is_gpu_connected_) return gpu;

  const int ranks = world_size();
  Memory memory;
  round.exchange_headers(HeaderPayload{},
                         error_of([&] { memory = backends_.cuda->allocate(int64_t{2} * ranks); }));
  std::vector<Bytes> send;
  std::vector<MutableBytes> receive;
  for (int peer = 0; peer < ranks; ++peer) {
    send.emplace_back(memory.get() + peer, 1);
    receive.emplace_back(memory.get() + ranks + peer, 1);
  }
  // This starts NCCL. If that fails, c10d leaves NCCL unusable on the thread that tried.
  std::async(std::launch::async, [&] { round.exchange("greeting", send, receive, gpu); }).get();
  is_gpu_connected_ = true;
  return gpu;
}

void Communicator::connect_host() {
  if (!backends_.cpu || !backends_.cpu->joins_processes() || world_size() == 1) return;
  if (is_host_connected_) return;
  Round round(*this, "connect_host");
  const char* const setting = std::getenv("SHARDWRIGHT_SHARED_MEMORY");
  const bool willing = setting == nullptr || std::string_view(setting) != "0";
  std::vector<std::unique_ptr<HostLink>> links = link_host(round, rank(), world_size(), willing);
  is_host_connected_ = true;
  ranks_in_shared_memory_ = static_cast<int>(
      world_size() - std::ranges::count(links, nullptr, &std::unique_ptr<HostLink>::get));
  if (ranks_in_shared_memory_ > 0) host_ = make_shared_memory_transport(control_, std::move(links));
}

Transport& Communicator::backend_for(DeviceId device) const {
  const bool on_host = device.type == DeviceType::kCpu;
  Transport* transport = on_host ? (backends_.cpu ? host_.get() : nullptr) : backends_.cuda.get();
  if (transport == nullptr && !on_host && backends_.make_cuda) {
    refuse(
        "a buffer lies on cuda, but this group has a back end only for cpu until every rank calls "
        "connect_gpu()");
  }
  if (transport == nullptr) {
    refuse("a buffer lies on {}, but this group has a back end only for {}", device.type,
           on_host ? DeviceType::kCuda : DeviceType::kCpu);
  }
  if (!on_host && transport->device() != device) {
    refuse("a buffer lies on cuda:{}, but this rank's back end is on cuda:{}", device.index,
           transport->device().index);
  }
  return *transport;
}

void Communicator::all_to_all(std::span<const TensorView> send,
                              std::span<const MutableTensorView> receive) {
  move_pieces(*this, "all_to_all", 0, [&](Pieces& pieces) {
    take_one_per_rank(send, "send", pieces.send);
    take_one_per_rank(receive, "receive", pieces.receive);
  });
}

void Communicator::scatter(std::span<const TensorView> pieces, const MutableTensorView& receive,
                           int source) {
  move_pieces(*this, "scatter", source, [&](Pieces& moved) {
    if (rank() == source) take_one_per_rank(pieces, "send", moved.send);
    moved.receive[source] = receive;
  });
}

void Communicator::broadcast(const MutableTensorView& values, int source) {
  move_pieces(*this, "broadcast", source, [&](Pieces& pieces) {
    if (rank() == source) std::ranges::fill(pieces.send, values);
    pieces.receive[source] = values;
  });
}

void Communicator::all_gather(const TensorView& send, std::span<const MutableTensorView> receive) {
  move_pieces(*this, "all_gather", 0, [&](Pieces& pieces) {
    std::ranges::fill(pieces.send, send);
    take_one_per_rank(receive, "receive", pieces.receive);
  });
}

void Communicator::all_reduce(const MutableTensorView& values) {
  Round round(*this, "all_reduce");
  std::optional<Packing> packing;
  const std::exception_ptr error = error_in("all_reduce", [&] {
    if (values.type == ScalarType::kUInt8) refuse("uint8 cannot be summed");
    packing.emplace(*this, std::span<const TensorView>(), std::span(&values, 1));
    packing->read_outputs();
  });
  const Shape own = shape_of(values);
  const std::vector<HeaderPayload> payloads =
      round.exchange_headers(std::bit_cast<HeaderPayload>(Offer{own}), error);
  for (int peer = 0; peer < world_size(); ++peer) {
    const Shape theirs = std::bit_cast<Offer>(payloads[peer]).piece;
    if (theirs == own) continue;
    refuse("all_reduce: rank {} has {}, but rank {} has {}", rank(), describe(own), peer,
           describe(theirs));
  }
  if (values.size() == 0) return;
  auto flat = MutableTensorView::vector(packing->receive()[0].data(), values.type, values.size());
  flat.device = values.device;
  round.all_reduce("data", flat);
  packing->write_back();
}

void Communicator::barrier() { Round(*this, "barrier").exchange_headers(HeaderPayload{}); }

}  // namespace shardwright
