#include "shardwright/quant/cuda/scratch.h"

#include <algorithm>

namespace shardwright::cuda {

std::byte* Scratch::bytes(int64_t count) {
  const int64_t granule = stream_.gpu().granule_bytes();
  if (count >= granule) return keep(stream_.allocate(count));
  count = round_up(std::max<int64_t>(count, 1), 16);
  if (count > std::ssize(unused_)) {
    const int64_t bytes = std::max(granule, count);
    unused_ = {keep(stream_.allocate(bytes)), static_cast<size_t>(bytes)};
  }
  std::byte* piece = unused_.data();
  unused_ = unused_.subspan(count);
  return piece;
}

MutableTensorView Scratch::matrix(ScalarType type, int64_t rows, int64_t columns) {
  std::byte* data = bytes(saturating_mul(saturating_mul(rows, columns), element_bytes(type)));
  MutableTensorView view = MutableTensorView::matrix(data, type, rows, columns);
  view.device = device();
  return view;
}

const int64_t* scan(ScanKernel kernel, Scratch& scratch) {
  kernel.out = scratch.array<int64_t>(kernel.sizes.bags + 1);
  if (kernel.blocks() > 1) {
    kernel.block_sums = scratch.array<int64_t>(kernel.blocks());
    ScanKernel first_pass = kernel;
    first_pass.only_sums = true;
    scratch.stream().launch(first_pass);
  }
  scratch.stream().launch(kernel);
  return kernel.out;
}

}  // namespace shardwright::cuda
