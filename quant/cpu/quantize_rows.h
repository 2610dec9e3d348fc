// The vectorized quantizer. It gives the bytes of quantize_row(), on every instruction set.

#pragma once

#include <cmath>
#include <cstdint>

#include "shardwright/core/row_format.h"
#include "shardwright/core/tensor_view.h"

namespace shardwright {

struct QuantizationError {
  double squared_error = 0;
  double squared_values = 0;

  double relative_rms() const {
    return squared_error == 0 ? 0 : std::sqrt(squared_error / squared_values);
  }
  QuantizationError& operator+=(const QuantizationError& other) {
    squared_error += other.squared_error;
    squared_values += other.squared_values;
    return *this;
  }
};

// `values` is fp32, fp16 or bf16 with contiguous rows. Writes the first row_bytes() of each uint8
// row of `out`, and adds to `error` unless that is null. Stops at the first row that has NaN or
// infinity or overflows fp16, and returns its index; otherwise returns -1.
int64_t quantize_rows(DataType type, const TensorView& values, const MutableTensorView& out,
                      QuantizationError* error);

}  // namespace shardwright
