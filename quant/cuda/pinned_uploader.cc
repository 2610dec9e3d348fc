#include "shardwright/quant/cuda/pinned_uploader.h"

#include <algorithm>
#include <cstring>

#include "shardwright/quant/cuda/runtime_calls.h"

namespace shardwright::cuda {
namespace {

constexpr int64_t kBlockBytes = int64_t{1} << 20;
constexpr size_t kMostBlocks = 64;

}  // namespace

void PinnedUploader::upload(std::byte* to, const std::byte* from, int64_t bytes,
                            cudaStream_t stream) {
  for (int64_t done = 0; done < bytes; done += kBlockBytes) {
    const int64_t size = std::min(kBlockBytes, bytes - done);
    const Block block = take();
    cudaError_t status = cudaEventSynchronize(block.read);
    if (status == cudaSuccess) {
      std::memcpy(block.memory, from + done, size);
      status = cudaMemcpyAsync(to + done, block.memory, size, cudaMemcpyHostToDevice, stream);
    }
    if (status == cudaSuccess) status = cudaEventRecord(block.read, stream);
    const std::lock_guard lock(mutex_);
    blocks_.push_back(block);
    check(status, gpu_, "copy from the host");
  }
}

PinnedUploader::Block PinnedUploader::take() {
  {
    const std::lock_guard lock(mutex_);
    if (!blocks_.empty()) {
      const cudaError_t status = cudaEventQuery(blocks_.front().read);
      ignore(status);
      if (status != cudaErrorNotReady || blocks_.size() >= kMostBlocks) {
        const Block block = blocks_.front();
        blocks_.pop_front();
        return block;
      }
    }
  }
  return make_block();
}

PinnedUploader::Block PinnedUploader::make_block() const {
  Block block;
  check(cudaEventCreateWithFlags(&block.read, cudaEventDisableTiming), gpu_, "create an event");
  const cudaError_t status = cudaMallocHost(&block.memory, kBlockBytes);
  if (status != cudaSuccess) ignore(cudaEventDestroy(block.read));
  check(status, gpu_, "pin host memory");
  return block;
}

}  // namespace shardwright::cuda
