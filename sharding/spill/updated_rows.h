// The rows that updates have replaced in a shard whose file is never written to.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <unordered_map>
#include <vector>

#include "shardwright/core/fork.h"
#include "shardwright/core/tensor_view.h"

namespace shardwright {

// Follows the rules of a ShardStore: any thread may call, and a write runs while no lookup does.
class UpdatedRows {
 public:
  UpdatedRows(int64_t shard_rows, int64_t stride_bytes);

  bool empty() const { return filter_.empty(); }
  // Null unless the row has been written.
  const std::byte* find(int64_t row) const {
    return empty() || !filter_[row & filter_mask_] ? nullptr : find_entry(row);
  }

  // With their index.
  int64_t bytes() const;
  // How much prepare_write() would add to that.
  int64_t added_bytes(std::span<const int64_t> rows) const;
  // Makes room, which stays if the write never runs. `bytes` is uint8 [rows, stride_bytes].
  std::function<void()> prepare_write(std::span<const int64_t> rows, Tensor bytes);

 private:
  struct Entry {
    std::byte* bytes = nullptr;
    bool is_written = false;
  };

  const std::byte* find_entry(int64_t row) const;
  int64_t bytes_of(int64_t rows) const;

  const int64_t stride_bytes_;
  // So that most rows need no lock: a bit is set if a written row has those low bits.
  const int64_t filter_mask_;
  std::vector<bool> filter_;

  mutable ForkSafeMutex mutex_;
  std::unordered_map<int64_t, Entry> entries_;
  std::vector<Memory> blocks_;
  std::span<std::byte> unused_;     // Of the last.
  std::vector<bool> first_filter_;  // Until the first write.
};

}  // namespace shardwright
