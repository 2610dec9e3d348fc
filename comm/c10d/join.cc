#include "shardwright/comm/c10d/join.h"

#include <optional>
#include <utility>

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "shardwright/comm/c10d/adapter.h"
#include "shardwright/comm/c10d/store.h"
#include "shardwright/comm/joining.h"

namespace shardwright {
namespace {

class LibTorchJoin final : public JoinBackend {
 public:
  LibTorchJoin(Rendezvous at, std::chrono::milliseconds timeout)
      : at_(std::move(at)), timeout_(timeout) {}

  KeyValueStore& open_store(const StoreAddress& address) override {
    store_.reset();
    const c10d::TCPStoreOptions options{.port = static_cast<uint16_t>(address.port),
                                        .isServer = address.is_server,
                                        .waitWorkers = false,
                                        .timeout = timeout_,
                                        .masterListenFd = address.listening_socket};
    return store_.emplace(c10::make_intrusive<c10d::TCPStore>(address.host, options));
  }

  Backends connect(const GroupAddress& address) override {
    using Gloo = c10d::ProcessGroupGloo;
    const c10::intrusive_ptr<c10d::Store> keys = store_->under(address.prefix);
    const auto options = Gloo::Options::create(timeout_);
    options->devices.push_back(address.interface.empty()
                                   ? Gloo::createDeviceForHostname(address.address)
                                   : Gloo::createDeviceForInterface(address.interface));
    options->threads = 1;  // They run c10d's collectives, which the adapter does not use.
    return {
        .cpu = make_transport(c10::make_intrusive<Gloo>(keys, at_.rank, at_.world_size, options)),
        .make_cuda = [keys, at = at_, timeout = timeout_](std::optional<int> gpu) {
          return make_nccl_transport(keys, at, gpu.value_or(at.local_rank), timeout);
        }};
  }

 private:
  const Rendezvous at_;
  const std::chrono::milliseconds timeout_;
  std::optional<C10dStore> store_;
};

}  // namespace

std::shared_ptr<Communicator> join_group(const Rendezvous& rendezvous,
                                         std::chrono::milliseconds timeout) {
  return join_with(std::make_shared<LibTorchJoin>(rendezvous, timeout), rendezvous, timeout);
}

}  // namespace shardwright
