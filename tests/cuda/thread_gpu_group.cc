#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include "shardwright/comm/threads/thread_group.h"
#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/tests/cuda/gpu_group.h"

namespace shardwright {
namespace {

// Moves a GPU's memory by way of the host. Like NCCL it has a stream of its own, and this one waits
// for no other.
class ViaHost final : public Transport {
 public:
  ViaHost(std::shared_ptr<Transport> host, int gpu)
      : host_(std::move(host)), stream_(cuda::open_gpu(gpu).new_stream()) {}

  int rank() const override { return host_->rank(); }
  int world_size() const override { return host_->world_size(); }
  DeviceId device() const override { return stream_->gpu().id(); }

  void exchange(std::span<const Bytes> send, std::span<const MutableBytes> receive,
                Deadline deadline) override {
    std::vector<std::vector<std::byte>> out;
    std::vector<std::vector<std::byte>> in;
    for (int peer = 0; peer < world_size(); ++peer) {
      out.push_back(cuda::download(send[peer].data(), std::ssize(send[peer]), *stream_));
      in.emplace_back(receive[peer].size());
    }
    host_->exchange(std::vector<Bytes>(out.begin(), out.end()),
                    std::vector<MutableBytes>(in.begin(), in.end()), deadline);
    for (int peer = 0; peer < world_size(); ++peer) {
      stream_->upload(receive[peer].data(), in[peer].data(), std::ssize(in[peer]));
    }
    stream_->synchronize();
  }

  void all_reduce(const MutableTensorView& values, Deadline deadline) override {
    const Tensor sums = cuda::copy_to_host(values, *stream_);
    host_->all_reduce(sums.view, deadline);
    copy(sums.view, values);
  }

  Memory allocate(int64_t bytes) override {
    Memory memory = stream_->allocate(bytes);
    stream_->synchronize();
    return memory;
  }

  void copy(const TensorView& from, const MutableTensorView& to) override {
    cuda::copy_tensor(from, to, *stream_);
    stream_->synchronize();
  }

 private:
  const std::shared_ptr<Transport> host_;
  const std::shared_ptr<cuda::Stream> stream_;
};

}  // namespace

int most_gpu_ranks() { return cuda::gpu_count() == 0 ? 0 : 8; }

std::chrono::milliseconds shortest_safe_timeout() { return std::chrono::seconds(2); }

void run_gpu_ranks(int world_size, std::chrono::milliseconds timeout,
                   const std::function<void(const std::shared_ptr<Communicator>&)>& body) {
  const std::vector<std::shared_ptr<Transport>> hosts = make_thread_group(world_size);
  std::vector<std::jthread> threads;
  threads.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    threads.emplace_back([&, rank] {
      SCOPED_TRACE("rank " + std::to_string(rank));
      const auto make_cuda = [&](std::optional<int> gpu) {
        return std::make_shared<ViaHost>(hosts[rank], gpu.value_or(rank % cuda::gpu_count()));
      };
      EXPECT_NO_THROW(body(std::make_shared<Communicator>(
          Backends{.cpu = hosts[rank], .make_cuda = make_cuda}, timeout)));
    });
  }
}

}  // namespace shardwright
