// The arguments and grids of the lookup kernels. All give the bits of the formula in
// cpu/pool_rows.h, for bags of any length, so the choice among them (lookups.h) changes only speed.

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/cache_set.h"
#include "shardwright/core/row_format.h"
#include "shardwright/quant/cuda/operands.h"

namespace shardwright::cuda {

// Of a row cache, on its GPU. The miss log follows it.
struct RowCacheHeader {
  uint64_t hits = 0;
  uint64_t misses = 0;
  CacheAddressing addressing;
  int64_t slot_count = 0;
  int64_t log_entries = 0;
  CacheSet* sets = nullptr;
  std::byte* slots = nullptr;
};
static_assert(sizeof(RowCacheHeader) == kCacheLineBytes);

// One shard. Rows start at multiples of 16 bytes, and are padded to one.
struct ShardRows {
  const std::byte* data = nullptr;
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t id_count = 0;                  // Valid ids are below this.
  const std::byte* remapping = nullptr;  // From id to row, int32 or int64. Null: ids are rows.
  RowCacheHeader* cache = nullptr;       // Unless it is null, `data` is pinned host memory.
  uint32_t stride_bytes = 0;
  int32_t columns = 0;
  DataType type = DataType::kInt8;
  bool has_wide_remapping = false;
};

// Bags to be looked up in one shard. An id whose row lies in another shard adds nothing.
struct LookupTask {
  ShardRows shard;
  Indices ids;
  const int64_t* offsets = nullptr;  // [bags + 1] into `ids`. Null: each id is a bag.
  int64_t bags = 0;
  Floats weights;              // Beside `ids`, unless its data is null. Or:
  int64_t position_count = 0;  // If not 0, `weights` has this many, by position in the bag.
  Indices bag_of_row;          // Unless its data is null, row r of `out` gets this bag.
  Matrix out;
  int64_t rows = 0;
  int32_t output = kUnchecked;  // For Faults.
  int32_t bags_per_block = 0;   // Only for LongBagsKernel.
  bool is_mean = false;
  // For a sequence with no remapping, whose shards share `out`: write only the rows of this shard's
  // ids, and if it is the first shard, the zeros of ids that have no row.
  bool shares_out = false;

  // Whether row r of `out` is always written, and gets bag r.
  bool is_in_order() const { return bag_of_row.data == nullptr && !shares_out; }
  // Whether, besides, its ids are rows that have no weights.
  bool is_plain() const {
    return is_in_order() && weights.data == nullptr && shard.remapping == nullptr;
  }
};

// A chunk is a run of a stored row's bytes. The first includes the scale and bias, which take the
// room of this many codes.
constexpr int header_columns(DataType type) {
  return static_cast<int>(header_bytes(type)) * 8 / bits_per_value(type);
}
constexpr int chunks_of(DataType type, int columns, int chunk_columns) {
  return (columns + header_columns(type) - 1) / chunk_columns + 1;
}
// A quad is four columns, from a multiple of 4.
constexpr int quads_of(int columns) { return (columns + 3) / 4; }

// Sixteen bytes, but no more running sums than the kernel has registers for.
constexpr int general_chunk_columns(DataType type) {
  return std::min(128 / bits_per_value(type), 32);
}
constexpr int plain_chunk_columns(DataType type) {
  return std::min(128 / bits_per_value(type), 16);
}

struct LookupLaunch {
  TaskTable<LookupTask> table;
  Faults* faults = nullptr;  // May be null if no task has an `output`.
  ReloadGuard guard;

  int64_t blocks() const { return table.blocks; }
};

// For any task whose shard has no cache.
struct LookupKernel : LookupLaunch {
  static int64_t blocks_of(const LookupTask& task) {
    const DataType type = task.shard.type;
    return ceil_div(task.rows * chunks_of(type, task.shard.columns, general_chunk_columns(type)),
                    kBlockThreads);
  }
};

// For any task whose shard has one.
struct CachedLookupKernel : LookupKernel {};

// Each pair of these values is compiled as a kernel of its own.
struct BlockShape {
  int threads = 128;       // Or 256.
  int rows_in_flight = 4;  // Or 2: how many a thread asks for before it waits for the first.
};

// For bags of a few ids to a few dozen.
struct PlainBagsKernel : LookupLaunch {
  BlockShape shape;

  // It has no registers for a stride between ids, or for a 64-bit row.
  static bool can_take(const LookupTask& task) {
    return task.is_plain() && task.ids.step_bytes == (task.ids.is_wide ? 8 : 4) &&
           task.shard.rows <= UINT32_MAX;
  }
  static int64_t blocks_of(const LookupTask& task, BlockShape shape) {
    const DataType type = task.shard.type;
    return ceil_div(task.rows * chunks_of(type, task.shard.columns, plain_chunk_columns(type)),
                    shape.threads);
  }
};

// For plain tasks where most bags have one id. A thread's rows in flight are of that many bags.
struct OneIdBagsKernel : LookupLaunch {
  BlockShape shape;

  static int64_t blocks_of(const LookupTask& task, BlockShape shape) {
    return ceil_div(ceil_div(task.rows, shape.rows_in_flight) * quads_of(task.shard.columns),
                    shape.threads);
  }
};

// A block of the next two kernels has one tile of columns, of a few consecutive bags.
struct Tiling {
  static constexpr int kColumns = 128;

  static constexpr int tiles(int columns) { return (columns - 1) / kColumns + 1; }
  // There must be a thread for each quad of each bag.
  static constexpr int most_bags_per_block(int columns) {
    return kBlockThreads / quads_of(std::min(columns, int{kColumns}));
  }
  static constexpr int64_t blocks(int64_t bags, int bags_per_block, int columns) {
    return ceil_div(bags, bags_per_block) * tiles(columns);
  }
};

// For tasks that are in order, with long bags or with few.
struct LongBagsKernel : LookupLaunch {
  static int64_t blocks_of(const LookupTask& task) {
    return Tiling::blocks(task.rows, task.bags_per_block, task.shard.columns);
  }
};

// What a call adds to a LookupTask that stays on the GPU.
struct SmallTask {
  std::byte* out = nullptr;  // Its first row and column.
  int32_t out_row_bytes = 0;
  int32_t resident = 0;  // In SmallCall::resident_tasks.
  int32_t output = kUnchecked;
  int32_t first_block = 0;
  uint16_t first_bag = 0;  // In the batch.
  uint16_t bags = 0;
  uint8_t bags_per_block = 0;
  bool uses_batch_weights = false;
  bool has_aligned_quads = false;
};

// A whole call in one launch, with no scan before it. Its last block checks `sizes`.
struct SmallCall {
  static constexpr int64_t kMostBags = UINT16_MAX;

  // Each is complete but for its bags, its destination and the batch's weights.
  const LookupTask* resident_tasks = nullptr;
  BagSizes sizes;
  Indices ids;
  Floats weights;
  ScalarType output_type = ScalarType::kFloat32;  // The outputs' columns are contiguous.
  Faults* faults = nullptr;
  ReloadGuard guard;
  int32_t task_count = 0;
  int32_t task_blocks = 0;

  int64_t blocks() const { return int64_t{task_blocks} + 1; }
};

struct SmallCallKernel : SmallCall {
  // A kernel's arguments may take 32,764 bytes, from CUDA 12.1. The launch copies all the room that
  // they have, so fewer tasks get a kernel with less.
  static constexpr int kFewTasks = 64;
  static constexpr int kMostTasks = 1000;

  const SmallTask* tasks = nullptr;  // On the host. They travel as arguments.
};

// What those are compiled as.

template <typename Kernel, int kThreadCount, int kRows>
struct Shaped : Kernel {
  static constexpr int kThreads = kThreadCount;
  static constexpr int kRowsInFlight = kRows;
};

template <typename Kernel, typename Body>
  requires requires(Kernel kernel) { kernel.shape; }
void as_compiled(const Kernel& kernel, const Body& body) {
  const bool has_four = kernel.shape.rows_in_flight == 4;
  if (kernel.shape.threads == 128) {
    return has_four ? body(Shaped<Kernel, 128, 4>{kernel}) : body(Shaped<Kernel, 128, 2>{kernel});
  }
  has_four ? body(Shaped<Kernel, 256, 4>{kernel}) : body(Shaped<Kernel, 256, 2>{kernel});
}

template <int kRoom>
struct InlineSmallCall : SmallCall {
  explicit InlineSmallCall(const SmallCallKernel& kernel) : SmallCall(kernel) {
    std::copy_n(kernel.tasks, task_count, tasks);
  }

  SmallTask tasks[kRoom];
};
static_assert(sizeof(InlineSmallCall<SmallCallKernel::kMostTasks>) + sizeof(int64_t) <= 32'764);

template <typename Body>
void as_compiled(const SmallCallKernel& kernel, const Body& body) {
  kernel.task_count <= SmallCallKernel::kFewTasks
      ? body(InlineSmallCall<SmallCallKernel::kFewTasks>(kernel))
      : body(InlineSmallCall<SmallCallKernel::kMostTasks>(kernel));
}

}  // namespace shardwright::cuda
