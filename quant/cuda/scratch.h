// The GPU memory of one call, and the launches that need some.

#pragma once

#include <array>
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

  // Holds other memory for as long as its own.
  std::byte* keep(Memory memory) { return blocks_.emplace_back(std::move(memory)).get(); }

  template <typename T>
  T* upload(const std::vector<T>& values) {
    T* copy = array<T>(std::ssize(values));
    const std::span<const std::byte> from = std::as_bytes(std::span(values));
    stream_.upload(reinterpret_cast<std::byte*>(copy), from.data(), std::ssize(from));
    return copy;
  }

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
  void add(const Task& task, int64_t blocks) {
    if (blocks == 0) return;
    tasks_.push_back(task);
    first_blocks_.push_back(blocks_);
    blocks_ += blocks;
  }
  void add(const Task& task) { add(task, ceil_div(task.threads(), kBlockThreads)); }

  TaskTable<Task> upload(Scratch& scratch) const {
    return upload_all(std::span<const TaskList, 1>(this, 1), scratch).front();
  }

  // In one copy.
  template <size_t kCount>
  static std::array<TaskTable<Task>, kCount> upload_all(std::span<const TaskList, kCount> lists,
                                                        Scratch& scratch) {
    std::vector<std::byte> joined;
    for (const TaskList& list : lists) {
      for (const auto part :
           {as_bytes(std::span(list.first_blocks_)), as_bytes(std::span(list.tasks_))}) {
        joined.insert(joined.end(), part.begin(), part.end());
      }
    }
    std::array<TaskTable<Task>, kCount> tables;
    if (joined.empty()) return tables;
    const auto* next = reinterpret_cast<const int64_t*>(scratch.upload(joined));
    for (size_t i = 0; i < kCount; ++i) {
      const int64_t count = std::ssize(lists[i].tasks_);
      tables[i] = {next, reinterpret_cast<const Task*>(next + count), count, lists[i].blocks_};
      next = reinterpret_cast<const int64_t*>(tables[i].tasks + count);
    }
    return tables;
  }

 private:
  std::vector<Task> tasks_;
  std::vector<int64_t> first_blocks_;
  int64_t blocks_ = 0;
};

// Runs a scan whose `block_sums` and `out` are unset, and returns its offsets.
const int64_t* scan(ScanKernel kernel, Scratch& scratch);

}  // namespace shardwright::cuda
