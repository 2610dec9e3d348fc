// The kernels' arguments and grids, apart from those of lookup_kernels.h. The *_body.h files hold
// their code, which nvcc compiles for the GPU and the tests compile for the CPU. No value of a
// batch can make a kernel leave its arrays.

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <variant>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/id_index.h"
#include "shardwright/core/row_format.h"
#include "shardwright/quant/cuda/lookup_kernels.h"
#include "shardwright/quant/cuda/operands.h"

namespace shardwright::cuda {

// Turns the bags' lengths or offsets, or both, into int64 offsets that never decrease and lie in
// [0, ids], whatever the input. One launch sums each block's bags, and a second writes the offsets.
struct ScanKernel {
  static constexpr int64_t kMostBlocks = 1024;

  BagSizes sizes;
  bool only_sums = false;
  int64_t* block_sums = nullptr;  // [blocks()]
  int64_t* out = nullptr;         // [bags + 1]
  Faults* faults = nullptr;       // If null, sizes.ids is only an upper bound.

  constexpr int64_t bags_per_thread() const {
    return std::max<int64_t>(8, ceil_div(sizes.bags, kMostBlocks * kBlockThreads));
  }
  constexpr int64_t blocks() const {
    return std::max<int64_t>(1, ceil_div(sizes.bags, bags_per_thread() * kBlockThreads));
  }
};

// Flags any entry of a batch's inverse indices that is not one of its key's bags.
struct CheckInverseKernel {
  Indices first_key;
  int64_t key_step_bytes = 0;
  const int64_t* bags_of_key = nullptr;
  int64_t keys = 0;
  int64_t samples = 0;
  Faults* faults = nullptr;

  int64_t blocks() const { return ceil_div(keys * samples, kBlockThreads); }
};

// Writes the row of each id of some bags, or kPrunedId. The host may not know how many ids those
// have, so the threads take them in turn.
struct MapIdsTask {
  IdIndex index;
  Indices ids;
  const int64_t* offsets = nullptr;  // As in a LookupTask.
  int64_t bags = 0;
  int64_t* rows = nullptr;  // Beside `ids`.
  int64_t thread_count = 0;
  bool counts_misses = false;

  int64_t threads() const { return thread_count; }
};

struct MapIdsKernel {
  TaskTable<MapIdsTask> table;
  Faults* faults = nullptr;
  ReloadGuard guard;

  int64_t blocks() const { return table.blocks; }
};

// Reports Faults::kLengths unless the offsets rise from 0 to `ids`.
struct CheckOffsetsTask {
  const int64_t* offsets = nullptr;  // [bags + 1]
  int64_t bags = 0;
  int64_t ids = 0;
  Faults* faults = nullptr;

  int64_t threads() const { return bags + 1; }
};

struct CheckOffsetsKernel {
  TaskTable<CheckOffsetsTask> table;

  int64_t blocks() const { return table.blocks; }
};

// Which ids of some bags go to one shard.
struct IdSelection {
  const int64_t* offsets = nullptr;  // [bags + 1] into the batch's ids.
  int64_t bags = 0;
  int64_t id_count = 0;
  int64_t first_id = 0;  // Valid ids are taken if they lie in [first_id, end_id).
  int64_t end_id = 0;
  bool takes_strays = false;  // Whether -1 and bad ids are taken, as -1.
};

// Counts the selected ids of each bag, or checks the bags, or both.
struct CountTask {
  IdSelection selection;
  int64_t* counts = nullptr;  // [bags], or null.
  int64_t longest_bag = kUnlimited;
  int32_t output = kUnchecked;
  bool has_weights = false;  // For the digest.

  int64_t threads() const { return selection.bags; }
};

struct CountKernel {
  TaskTable<CountTask> table;
  Indices ids;
  Faults* faults = nullptr;
  // Unless null, [kBlockThreads] words whose sum grows by a digest of the counted ids, their
  // weights and their places. It does not depend on the order of keys or the width of ids.
  uint64_t* digest = nullptr;
  Floats weights;

  int64_t blocks() const { return table.blocks; }
};

// Copies the selected ids, in order, to a message. Every array but `ids` may be null.
struct PackTask {
  IdSelection selection;
  const int64_t* places = nullptr;  // [bags + 1]: a running sum of the counts, from any value.
  int64_t* offsets = nullptr;       // [bags + 1]: the same from 0.
  std::byte* ids = nullptr;
  float* weights = nullptr;
  int64_t* origins = nullptr;  // Where each id stood in the batch.
  bool has_wide_ids = false;

  int64_t threads() const { return selection.bags + 1; }
};

struct PackKernel {
  TaskTable<PackTask> table;
  Indices ids;
  Floats weights;

  int64_t blocks() const { return table.blocks; }
};

// Adds up the shards' answers in order, and writes the result to its columns in the output's type.
struct AssembleTask {
  const Matrix* parts = nullptr;  // Each [rows, columns].
  int64_t part_count = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  const int64_t* mean_offsets = nullptr;  // Unless null, divide by these bags' lengths.
  const int64_t* origins = nullptr;       // Unless null, row r goes to origins[r] - first_origin.
  int64_t first_origin = 0;
  Matrix out;

  int64_t threads() const { return rows * ceil_div(columns, 4); }
};

struct AssembleKernel {
  TaskTable<AssembleTask> table;

  int64_t blocks() const { return table.blocks; }
};

// Gives each sample a copy of its bag's row or, in a sequence, rows.
struct ExpandTask {
  Matrix from;
  Matrix out;
  int64_t rows = 0;  // Of `out`.
  int64_t columns = 0;
  Indices bag_of_sample;
  int64_t samples = 0;
  int64_t bags = 0;
  // Only for a sequence.
  const int64_t* bag_offsets = nullptr;     // [bags + 1]: rows of `from`, plus any constant.
  const int64_t* sample_offsets = nullptr;  // [samples + 1]: rows of `out`.

  int64_t threads() const { return rows * ceil_div(columns, 4); }
};

struct ExpandKernel {
  TaskTable<ExpandTask> table;

  int64_t blocks() const { return table.blocks; }
};

// Copies between matrices of any type and strides.
struct CopyKernel {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t element_bytes = 0;
  int64_t from_strides[2] = {};  // In elements.
  int64_t to_strides[2] = {};
  const int64_t* from_rows = nullptr;  // Unless null, row r comes from this one.
  const int64_t* to_rows = nullptr;    // Likewise, it goes to this one. They all differ.

  int64_t blocks() const { return ceil_div(rows * columns, kBlockThreads); }
};

// Gives the bytes of quantize_row(), cut to a shard's columns.
struct QuantizeKernel {
  static constexpr int kThreadsPerRow = 16;
  static constexpr int kRowsPerBlock = kBlockThreads / kThreadsPerRow;

  Matrix values;  // [rows, dim]
  int64_t rows = 0;
  int64_t dim = 0;
  int64_t first_column = 0;
  int64_t columns = 0;
  DataType type = DataType::kInt8;
  std::byte* out = nullptr;
  int64_t stride_bytes = 0;  // A multiple of 4. The padding becomes zeros.
  // Lowered to the first row that has NaN or infinity, or overflows fp16.
  uint64_t* first_bad_row = nullptr;

  int64_t blocks() const { return ceil_div(rows, kRowsPerBlock); }
};

// Takes the rows of a shard's miss log into its cache, and empties the log.
struct FillCacheTask {
  ShardRows shard;
  int64_t most_log_entries = 0;

  int64_t threads() const { return most_log_entries; }
};

struct FillCacheKernel {
  TaskTable<FillCacheTask> table;

  int64_t blocks() const { return table.blocks; }
};

// Copies those of the rows that are in the shard's cache from the host again. They all differ.
struct RefreshCacheKernel {
  ShardRows shard;
  const int64_t* rows = nullptr;
  int64_t count = 0;

  int64_t blocks() const { return ceil_div(count, kBlockThreads); }
};

using Kernel =
    std::variant<ScanKernel, CheckInverseKernel, CheckOffsetsKernel, MapIdsKernel, LookupKernel,
                 PlainBagsKernel, OneIdBagsKernel, LongBagsKernel, SmallCallKernel, CountKernel,
                 PackKernel, AssembleKernel, ExpandKernel, CopyKernel, QuantizeKernel,
                 CachedLookupKernel, FillCacheKernel, RefreshCacheKernel>;

inline int64_t blocks_of(const Kernel& kernel) {
  return std::visit([](const auto& args) { return args.blocks(); }, kernel);
}

// Calls body(arguments) with the type that run_block() is compiled for. They refer to no memory of
// the host, so a launch may keep them.
template <typename Body>
void visit_compiled(const Kernel& kernel, const Body& body) {
  std::visit(
      [&](const auto& args) {
        if constexpr (requires { as_compiled(args, body); }) {
          as_compiled(args, body);
        } else {
          body(args);
        }
      },
      kernel);
}

template <typename Compiled>
constexpr int threads_of() {
  if constexpr (requires { Compiled::kThreads; }) {
    return Compiled::kThreads;
  } else {
    return kBlockThreads;
  }
}

// CUDA's limit on a grid's first dimension.
inline constexpr int64_t kMostGridBlocks = (int64_t{1} << 31) - 1;

// Calls launch(first block, blocks) for each grid that it takes to cover `blocks`. CUDA refuses an
// empty grid, so there is none.
template <typename Launch>
void for_each_grid(int64_t blocks, int64_t most_per_grid, const Launch& launch) {
  for (int64_t first = 0; first < blocks; first += most_per_grid) {
    launch(first, std::min(most_per_grid, blocks - first));
  }
}

}  // namespace shardwright::cuda
