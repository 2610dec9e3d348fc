// The GPU memory of one call, and the launches that need some.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "shardwright/core/tensor_view.h"
#include "shardwright/quant/cuda/gpu.h"

namespace shardwright::cuda {

// Hands out pieces of a few stream allocations, which go back when it is destroyed. For one thread.
class Scratch {
 public:
  explicit Scratch(Stream& stream) : stream_(stream) {}

  Stream& stream() const { return stream_; }
  DeviceId device() const { return stream_.gpu().id(); }

  // Uninitialized, aligned to 16 bytes, and never null.
  std::byte* bytes(int64_t count);

  template <typename T>
  T* array(int64_t count) {
    return reinterpret_cast<T*>(bytes(saturating_mul(count, sizeof(T))));
  }
  MutableTensorView matrix(ScalarType type, int64_t rows, int64_t columns);

  template <typename T>
  T* upload(const std::vector<T>& values) {
    return reinterpret_cast<T*>(upload_joined(std::as_bytes(std::span(values)), {}));
  }
  // One after the other, in one copy.
  std::byte* upload_joined(std::span<const std::byte> first, std::span<const std::byte> second);

 private:
  Stream& stream_;
  std::vector<Memory> blocks_;
  std::span<std::byte> unused_;
};

// Gathers the tasks of one launch.
template <typename Task>
class TaskList {
 public:
  // Ignores a task that has nothing to do.
  void add(const Task& task) {
    if (task.threads() == 0) return;
    tasks_.push_back(task);
    first_blocks_.push_back(blocks_);
    blocks_ += ceil_div(task.threads(), kBlockThreads);
  }

  TaskTable<Task> upload(Scratch& scratch) const {
    if (tasks_.empty()) return {};
    const auto* first_blocks = reinterpret_cast<const int64_t*>(scratch.upload_joined(
        std::as_bytes(std::span(first_blocks_)), std::as_bytes(std::span(tasks_))));
    return {first_blocks, reinterpret_cast<const Task*>(first_blocks + tasks_.size()),
            std::ssize(tasks_), blocks_};
  }

 private:
  std::vector<Task> tasks_;
  std::vector<int64_t> first_blocks_;
  int64_t blocks_ = 0;
};

// Runs a scan whose `block_sums` and `out` are unset, and returns its offsets.
const int64_t* scan(ScanKernel kernel, Scratch& scratch);

}  // namespace shardwright::cuda
