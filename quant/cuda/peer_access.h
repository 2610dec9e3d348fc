// Copies between the GPUs of one process.
//
// They must go between memory of Gpu::allocate(), and never a stream's. Once a stream's pool has
// been opened to a peer, the driver can lose copies into it without an error (NVIDIA bug 6098762).

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "shardwright/quant/cuda/gpu.h"

namespace shardwright::cuda {

// Turns on direct copies between each pair that can have them, and sends a pattern each way. Throws
// if one does not arrive.
void connect_peers(std::span<Gpu* const> gpus);

// Lends memory for such copies, under the rules of Stream::allocate(). It keeps the blocks that
// come back, since freeing one would wait for the GPU. Any thread may call. It must outlive its
// loans.
class PeerBuffers {
 public:
  explicit PeerBuffers(Gpu& gpu) : gpu_(gpu) {}

  // At least `bytes`. A new block has exactly that many, so callers should ask for few sizes.
  Memory lend(int64_t bytes, Stream& stream);

 private:
  struct Block {
    Memory memory;
    // Has waited for the last borrower's stream, which may be gone by the next loan.
    std::shared_ptr<Stream> returned;
  };
  using Blocks = std::multimap<int64_t, Block>;

  Blocks::node_type take(int64_t bytes);

  Gpu& gpu_;
  std::mutex mutex_;
  Blocks idle_;  // By size.
};

}  // namespace shardwright::cuda
