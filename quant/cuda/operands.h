// What several kernels take as arguments. All pointers are to the memory of the GPU that runs the
// kernel. These are plain values, made on the host and copied bytewise.

#pragma once

#include <cstddef>
#include <cstdint>

#include "shardwright/core/tensor_view.h"

namespace shardwright::cuda {

// Of every kernel that does not say otherwise.
inline constexpr int kBlockThreads = 128;

// An int32 or int64 vector with any stride.
struct Indices {
  const std::byte* data = nullptr;
  int64_t step_bytes = 0;
  bool is_wide = false;

  static Indices of(const TensorView& view) {
    return {view.data, view.strides[0] * element_bytes(view.type), view.type == ScalarType::kInt64};
  }
  static Indices of(const int64_t* values) {
    return {reinterpret_cast<const std::byte*>(values), sizeof(int64_t), true};
  }
};

// An fp32 vector with any stride.
struct Floats {
  const float* data = nullptr;
  int64_t step = 1;

  static Floats of(const TensorView& view) { return {view.as<float>(), view.strides[0]}; }
};

// An fp32, fp16 or bf16 matrix with any strides. Kernels go through it four columns at a time.
struct Matrix {
  std::byte* data = nullptr;
  int64_t row_bytes = 0;
  int64_t column_bytes = 0;
  ScalarType type = ScalarType::kFloat32;
  bool has_aligned_quads = false;  // Columns 4n to 4n + 3 of a row can be moved as one word.

  static Matrix of(const TensorView& view) {
    const int64_t bytes = element_bytes(view.type);
    const auto start = static_cast<int64_t>(reinterpret_cast<uintptr_t>(view.data));
    return {const_cast<std::byte*>(view.data), view.strides[0] * bytes, view.strides[1] * bytes,
            view.type,
            view.strides[1] == 1 && view.strides[0] % 4 == 0 && start % (4 * bytes) == 0};
  }
};

// What the kernels have found wrong with a batch. Starts as zeros, and is only ever added to.
struct Faults {
  static constexpr uint32_t kLengths = 1;  // Lengths or offsets do not add up to the ids.
  static constexpr uint32_t kInverseIndex = 2;
  static constexpr uint32_t kLongBag = 4;  // More ids than position weights.
  static constexpr uint32_t kStaleGraph = 8;

  uint64_t bad_ids = 0;
  // One of the bad ids, if there are any.
  int64_t id = 0;
  int64_t bag = 0;
  int32_t output = 0;
  uint32_t malformed = 0;  // The bits above.
  // Unless null, a word of Gpu::allocate_mapped() that is set to 1 at any fault. While it is 0, the
  // host need not download the rest.
  uint32_t* raised = nullptr;
};

// For a CUDA graph, which may outlive the shards. Unless `reloads` is null, a kernel reads them
// only while the two counts are equal, and otherwise reports Faults::kStaleGraph.
struct ReloadGuard {
  const uint64_t* reloads = nullptr;
  uint64_t reloads_at_capture = 0;
};

// Where a batch's bags end, as its caller states it: by lengths, by offsets, or by both.
struct BagSizes {
  Indices lengths;
  Indices offsets;
  bool has_lengths = false;
  bool has_offsets = false;
  int64_t bags = 0;
  int64_t ids = 0;
};

// The `output` of a task that leaves it to another to report bad ids.
inline constexpr int32_t kUnchecked = -1;

// Tasks of different sizes in one launch. Task i has the blocks from first_blocks[i] up to the next
// task's, so a block serves one task and never diverges on the task's fields.
template <typename Task>
struct TaskTable {
  const int64_t* first_blocks = nullptr;
  const Task* tasks = nullptr;
  int64_t count = 0;
  int64_t blocks = 0;
};

}  // namespace shardwright::cuda
