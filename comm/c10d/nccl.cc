#include "shardwright/comm/c10d/nccl.h"

#include <cstdlib>
#include <optional>
#include <string>

#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/env.h>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "shardwright/comm/joining.h"
#include "shardwright/comm/round.h"
#include "shardwright/core/error.h"
#include "shardwright/core/text.h"

namespace shardwright {
namespace {

// c10d takes this only from the environment, and reads it in a group's constructor.
class WithoutWatchdog {
 public:
  WithoutWatchdog() { c10::utils::set_env(kName, "1"); }
  ~WithoutWatchdog() { before_ ? setenv(kName, before_->c_str(), 1) : unsetenv(kName); }
  WithoutWatchdog(const WithoutWatchdog&) = delete;
  WithoutWatchdog& operator=(const WithoutWatchdog&) = delete;

 private:
  static constexpr const char* kName = "TORCH_NCCL_BLOCKING_WAIT";

  const std::optional<std::string> before_ = c10::utils::get_env(kName);
};

// Dropped as it is, a group would warn, and abort sends that are still on their way to a peer.
class OwnGroup final : public c10d::ProcessGroupNCCL {
 public:
  using ProcessGroupNCCL::ProcessGroupNCCL;

  ~OwnGroup() override {
    if (!terminateProcessGroup_) error_of([&] { shutdown(); });
  }
};

}  // namespace

bool has_nccl() { return true; }

c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                    const Rendezvous& rendezvous, int gpu,
                                                    std::chrono::milliseconds timeout) {
  if (const int gpus = int{c10::cuda::device_count()}; gpu < 0 || gpu >= gpus) {
    fail(ErrorKind::kUnavailable,
         "rank {} is to use cuda:{}, but sees {}; NCCL needs a GPU for each process",
         rendezvous.rank, gpu, counted(gpus, "GPU"));
  }
  keep_nccl_on_loopback(rendezvous);
  const auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = timeout;
  const WithoutWatchdog without_watchdog;
  return c10::make_intrusive<OwnGroup>(c10::make_intrusive<c10d::PrefixStore>("nccl", store),
                                       rendezvous.rank, rendezvous.world_size, options);
}

}  // namespace shardwright
