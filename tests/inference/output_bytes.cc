#include "shardwright/tests/inference/output_bytes.h"

#include <cstring>
#include <vector>

#include <gtest/gtest.h>

namespace shardwright {

std::string raw_bytes(const TensorView& view) {
  const Tensor copy = contiguous_copy(view);
  return {copy.view.as<char>(), static_cast<size_t>(copy.view.size_bytes())};
}

void expect_same_in_buffers(const ShardedModel& sharded, const Batch& batch, bool column_major) {
  const Outputs expected = sharded.forward(batch);
  const std::vector<int64_t> rows = sharded.output_rows(batch);
  std::vector<Tensor> buffers;
  std::vector<MutableTensorView> slices;
  for (size_t m = 0; m < rows.size(); ++m) {
    const int64_t columns = sharded.layout().matrices[m].columns;
    Tensor& buffer =
        buffers.emplace_back(Tensor::matrix(sharded.layout().dtype, rows[m], columns + 3));
    std::memset(buffer.view.data, 0xff, buffer.view.size_bytes());  // NaN.
    if (column_major) buffer.view.strides = {1, rows[m]};
    slices.push_back(buffer.view.slice_columns(1, columns));
  }
  sharded.forward_into(batch, slices);
  for (size_t m = 0; m < rows.size(); ++m) {
    EXPECT_TRUE(raw_bytes(slices[m]) == raw_bytes(expected.matrices[m].values.view));
    const std::string margins =
        raw_bytes(buffers[m].view.slice_columns(0, 1)) +
        raw_bytes(buffers[m].view.slice_columns(slices[m].columns() + 1, 2));
    EXPECT_EQ(margins.find_first_not_of('\xff'), std::string::npos);
  }
}

}  // namespace shardwright
