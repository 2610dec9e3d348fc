// Looks bags of ids up, in two steps. The first fills a window with row addresses, weights and
// places in the output, and so does all that depends on the batch's form or the plan. The second is
// quant/cpu/pool_rows.h. A window spans bags and features, so the kernel keeps cache misses in
// flight across them, even when every feature has a single id.
//
// A window with rows that must come from disk is set aside while those are read, and the next ones
// are filled and pooled meanwhile. So a thread has all the misses of its share of a batch under way
// together, and still adds each bag's rows in id order.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "shardwright/core/batch.h"
#include "shardwright/core/batch_shape.h"
#include "shardwright/core/model.h"
#include "shardwright/quant/cpu/pool_rows.h"
#include "shardwright/sharding/cpu/waiting_windows.h"
#include "shardwright/sharding/store/id_mapper.h"
#include "shardwright/sharding/store/shard_store.h"

namespace shardwright {

// The arrays of a batch or of a request, which have been checked.
struct JaggedIds {
  TensorView ids;
  BagLengths lengths;
  TensorView weights;
};

// Consecutive bags, to be looked up in one store.
struct BagLookup {
  const JaggedIds* source = nullptr;
  const IdMapper* mapper = nullptr;
  const ShardStore* store = nullptr;
  Pooling pooling = Pooling::kSum;
  bool uses_batch_weights = false;
  bool counts_misses = false;
  std::span<const float> position_weights;  // If any, they cover the longest bag.

  int64_t first_bag = 0;
  int64_t bags = 0;
  int64_t first_id = 0;
  int64_t ids = 0;
  bool one_id_each = false;  // If the caller knows so, lengths are not read.

  // The output has a row for each bag or, without pooling, for each id.
  ScalarType out_type = ScalarType::kFloat32;
  std::byte* out = nullptr;
  int64_t out_stride_bytes = 0;
  // If not null, bag i writes from row out_rows[i], or nowhere if that is negative.
  const int64_t* out_rows = nullptr;
  // The output will not be read from this core's cache, so it need not be brought there to be
  // overwritten.
  bool streams = false;

  std::span<const std::byte> upcoming;  // Prefetched meanwhile; see upcoming_rows.h.
};

// For one thread. It is meant to live on the stack (about 56 KiB), and allocates nothing for
// resident stores. After a throw it can only be destroyed.
class LookupPipeline {
 public:
  // It waits for no disk past `deadline`.
  explicit LookupPipeline(Deadline deadline);
  LookupPipeline(const LookupPipeline&) = delete;
  LookupPipeline& operator=(const LookupPipeline&) = delete;

  // Queues the lookup; its output is only certain to be written after flush(). Returns how many of
  // its ids were out of range. Those are treated as pruned.
  int64_t add(const BagLookup& lookup);
  void flush();
  // Whether it has met a store that is not resident, so that flush() may wait.
  bool has_fetch() const { return waiting_.has_value(); }

 private:
  static constexpr int kWindowRows = 2048;  // Each window starts cold: 256 was 13% slower.
  static constexpr int kWindowBags = 512;
  static constexpr int kWindowRuns = 64;

  // How far a lookup has come.
  struct Cursor {
    int64_t bag = 0;       // From the lookup's first.
    int64_t id = 0;        // Likewise.
    int64_t position = 0;  // Within the bag.
  };

  // Each fills slots with as many bags as fit the window, and returns the number of their ids.
  int queue_pooled(const BagLookup& lookup, Cursor& cursor);
  int queue_sequence(const BagLookup& lookup, Cursor& cursor);

  // For a lookup whose every id is a row of the output. It needs no slots.
  [[gnu::always_inline]] inline int64_t add_single_rows(const BagLookup& lookup);
  int64_t pool_long_bag(BagLookup lookup, const Cursor& cursor, int64_t length);
  // Turns the `ids` of the slots from `first_slot` on into a run.
  int64_t close_run(const BagLookup& lookup, const Cursor& start, int first_slot, int ids);
  // Adds a run without bags or weights, and the addresses of its rows. Returns its bad ids.
  [[gnu::always_inline]] inline int64_t open_run(const BagLookup& lookup, int64_t first_id,
                                                 int ids);

  // Pools it, or sets it aside.
  void close_window();

  int row_count_ = 0;
  int bag_count_ = 0;
  int run_count_ = 0;
  std::array<const std::byte*, kWindowRows + kRowLookahead> rows_;
  std::array<float, kWindowRows> weights_;
  std::array<BagSlot, kWindowBags + kBagLookahead> bags_;
  std::array<BagRun, kWindowRuns> runs_;
  std::array<int64_t, kWindowRows> mapped_ids_;

  const Deadline deadline_;
  std::optional<WaitingWindows> waiting_;  // From the first store that is not resident.
};

}  // namespace shardwright
