#include "shardwright/sharding/spill/updated_rows.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <mutex>
#include <utility>

#include "shardwright/quant/cpu/pool_rows.h"

namespace shardwright {
namespace {

constexpr int64_t kMostFilterBits = int64_t{1} << 22;
constexpr int64_t kLeastBlockBytes = int64_t{16} << 10;
constexpr int64_t kEntryBytes = 64;  // A node and its buckets, as glibc allocates them.

}  // namespace

UpdatedRows::UpdatedRows(int64_t shard_rows, int64_t stride_bytes)
    : stride_bytes_(stride_bytes),
      filter_mask_(
          static_cast<int64_t>(std::bit_ceil<uint64_t>(std::min(shard_rows, kMostFilterBits))) -
          1) {}

const std::byte* UpdatedRows::find_entry(int64_t row) const {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(row);
  return found != entries_.end() && found->second.is_written ? found->second.bytes : nullptr;
}

int64_t UpdatedRows::bytes_of(int64_t rows) const { return rows * (stride_bytes_ + kEntryBytes); }

int64_t UpdatedRows::bytes() const {
  const std::lock_guard lock(mutex_);
  return bytes_of(std::ssize(entries_));
}

// Only the thread that prepares a write changes the map, so it needs no lock to read it.
int64_t UpdatedRows::added_bytes(std::span<const int64_t> rows) const {
  return bytes_of(
      std::ranges::count_if(rows, [&](int64_t row) { return !entries_.contains(row); }));
}

std::function<void()> UpdatedRows::prepare_write(std::span<const int64_t> rows, Tensor bytes) {
  if (filter_.empty()) first_filter_.resize(filter_mask_ + 1);
  std::vector<std::pair<const int64_t, Entry>*> targets;
  targets.reserve(rows.size());
  for (const int64_t row : rows) {
    if (unused_.empty()) {
      const int64_t size = round_up(kLeastBlockBytes, stride_bytes_);
      unused_ = std::span(
          blocks_.emplace_back(host_device().allocate(size + kRowOverreadBytes)).get(), size);
    }
    const std::lock_guard lock(mutex_);
    const auto [entry, is_new] = entries_.try_emplace(row, Entry{unused_.data()});
    if (is_new) unused_ = unused_.subspan(stride_bytes_);
    targets.push_back(&*entry);
  }
  return [this, targets = std::move(targets), bytes = std::move(bytes)] {
    if (filter_.empty()) filter_.swap(first_filter_);
    for (int64_t i = 0; i < std::ssize(targets); ++i) {
      auto& [row, entry] = *targets[i];
      std::memcpy(entry.bytes, bytes.view.at(i), stride_bytes_);
      entry.is_written = true;
      filter_[row & filter_mask_] = true;
    }
  };
}

}  // namespace shardwright
