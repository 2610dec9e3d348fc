// Memory for outputs. The system hands a large block out as fresh pages, and clearing them can take
// as long as the lookups that fill them, so a few blocks that the caller has dropped are kept.

#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "shardwright/core/fork.h"
#include "shardwright/core/tensor_view.h"

namespace shardwright {

// Safe for any number of threads. Must be owned by a shared_ptr; its tensors may outlive it.
class OutputPool : public std::enable_shared_from_this<OutputPool> {
 public:
  explicit OutputPool(size_t most_kept) : most_kept_(most_kept) { kept_.reserve(most_kept + 1); }

  // Contiguous and uninitialized.
  Tensor matrix(ScalarType type, int64_t rows, int64_t columns);

 private:
  struct Block {
    Memory memory;
    int64_t bytes = 0;
  };

  Block take(int64_t bytes);
  void keep(Block block);

  const size_t most_kept_;
  ForkSafeMutex mutex_;
  std::vector<Block> kept_;  // Oldest first.
};

}  // namespace shardwright
