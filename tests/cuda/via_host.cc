#include "shardwright/tests/cuda/via_host.h"

#include <vector>

#include "shardwright/quant/cuda/transfer.h"

namespace shardwright {
namespace {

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

std::shared_ptr<Transport> via_host(std::shared_ptr<Transport> host, int gpu) {
  return std::make_shared<ViaHost>(std::move(host), gpu);
}

}  // namespace shardwright
