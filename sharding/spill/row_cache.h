// The rows of one shard that are kept in memory, in front of a disk. core/cache_set.h has the index
// and the eviction rule.
//
// Readers take no lock and copy nothing, so a slot cannot be reused while one may be reading it.
// Eviction therefore has two steps. The first takes the old row out of the index. The second writes
// the new one, once every reader from before the first has left. Nobody waits for that: whichever
// reader leaves last does it.

#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "shardwright/core/cache_layout.h"
#include "shardwright/core/cache_set.h"
#include "shardwright/core/fork.h"
#include "shardwright/core/tensor_view.h"

namespace shardwright {

// Rows go by the table's own numbers. Any thread may call.
class RowCache {
 public:
  // `memory` has the layout, with kRowOverreadBytes after it. The slots are touched only as they
  // fill.
  RowCache(std::byte* memory, const CacheLayout& layout, const Block& shard, int64_t stride_bytes);

  // While it lives, the addresses that it has given stay valid.
  class Reader {
   public:
    explicit Reader(RowCache& cache);
    Reader(const Reader&) = delete;
    Reader& operator=(const Reader&) = delete;
    ~Reader();

    // Writes the address of each of the int32 or int64 `rows`, or null. Returns how many got null.
    int64_t find(const TensorView& rows, const std::byte** addresses) const;

   private:
    RowCache& cache_;
    uint64_t epoch_ = 0;
  };

  struct Miss {
    int64_t row = 0;
    const std::byte* bytes = nullptr;
    bool recurred = false;  // It was asked for again before it arrived.
  };
  // Offers rows that were read from disk. The caller has a Reader.
  void admit(std::span<const Miss> misses);

  // Changes a row if it is here. There must be no Reader.
  void overwrite(int64_t row, const std::byte* bytes);

  // Of the slots that are in use or free to be.
  int64_t usable_bytes() const;
  // Returns that much more of its memory to the system, or with a negative amount takes some back.
  // It waits for the readers that there are, so the caller must have none.
  void give_up(int64_t bytes);

 private:
  // Rows whose slots have been taken out of the index for them.
  struct Arrivals {
    struct Entry {
      CacheAddressing::Place place;
      int way = 0;
    };
    std::vector<Entry> entries;
    std::vector<std::byte> rows;
  };

  template <typename Id>
  int64_t find(const TensorView& rows, const std::byte** addresses) const;
  std::byte* slot_at(uint64_t set, int way) const {
    return slots_ + addressing_.slot_of(set, way) * stride_bytes_;
  }

  // These need the mutex.
  void admit(const Miss& miss);
  void advance();
  void publish(Arrivals& arrivals);

  void leave(uint64_t epoch);
  void wait_for_readers();

  CacheSet* const sets_;
  std::byte* const slots_;
  const CacheAddressing addressing_;
  const int64_t slot_count_;
  const int64_t first_row_;
  const int64_t rows_;
  const int64_t stride_bytes_;

  // A reader is counted under the parity of the epoch in which it came. The epoch moves on only
  // when the readers of the one before it have left.
  alignas(kCacheLineBytes) std::atomic<uint64_t> epoch_ = 0;
  std::array<std::atomic<int64_t>, 2> readers_ = {};
  std::atomic<bool> has_arrivals_ = false;

  mutable ForkSafeMutex mutex_;
  int64_t given_up_bytes_ = 0;
  int64_t usable_slots_;
  Arrivals of_this_epoch_;
  Arrivals of_last_epoch_;
  const ForkHandler fork_handler_;
};

}  // namespace shardwright
