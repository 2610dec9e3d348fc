#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

#include "shardwright/core/half.h"
#include "shardwright/tests/cuda/kernel_checks.h"

namespace shardwright::cuda {

enum class Arrangement { kAligned, kMisaligned, kTransposed };

// A matrix on the GPU with a margin around it, and on the host the bytes that all of it should
// have.
class Canvas {
 public:
  Canvas(ScalarType type, int64_t rows, int64_t columns, Arrangement arrangement, Scratch& scratch)
      : scratch_(&scratch) {
    const int64_t width = round_up(columns + 8, 4);
    const int64_t margin = arrangement == Arrangement::kAligned ? 4 : 1;
    expected_.assign(rows * width * element_bytes(type), 0xff);
    memory_ = scratch.upload(expected_);
    view_ = MutableTensorView::matrix(reinterpret_cast<std::byte*>(memory_), type, rows, width);
    if (arrangement == Arrangement::kTransposed) view_.strides = {1, rows};
    view_ = view_.slice_columns(margin, columns);
  }

  Matrix matrix() const { return Matrix::of(view_); }

  void expect(int64_t row, int64_t column, float value) {
    uint8_t* at = &expected_[reinterpret_cast<uint8_t*>(view_.at(row, column)) - memory_];
    const uint16_t half =
        view_.type == ScalarType::kFloat16 ? float_to_fp16(value) : float_to_bf16(value);
    std::memcpy(at, view_.type == ScalarType::kFloat32 ? static_cast<const void*>(&value) : &half,
                element_bytes(view_.type));
  }

  // Makes the GPU hold what is expected, for a matrix that a kernel reads.
  void paint() const {
    scratch_->stream().upload(reinterpret_cast<std::byte*>(memory_),
                              reinterpret_cast<const std::byte*>(expected_.data()),
                              std::ssize(expected_));
  }

  void verify(std::string_view what) const {
    require_equal(fetch(memory_, std::ssize(expected_), *scratch_), expected_, what);
  }

 private:
  Scratch* scratch_;
  std::vector<uint8_t> expected_;
  uint8_t* memory_ = nullptr;
  MutableTensorView view_;
};

}  // namespace shardwright::cuda
