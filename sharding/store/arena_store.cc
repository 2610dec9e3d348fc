#include "shardwright/sharding/store/arena_store.h"

#include <cstring>
#include <utility>

#include "shardwright/quant/cpu/row_addresses.h"
#include "shardwright/quant/cuda/transfer.h"

namespace shardwright {
namespace {

class ArenaStore final : public ShardStore {
 public:
  ArenaStore(ResidentColumns columns, cuda::Stream* stream)
      : ShardStore(columns, true), columns_(std::move(columns)), stream_(stream) {}

  int64_t find_rows(const TensorView& rows, const std::byte** addresses, float* weights,
                    RowFetch* /*fetch*/) const override {
    return shardwright::find_rows(columns_, rows, addresses, weights);
  }

  std::span<const std::byte> contiguous_rows() const override {
    if (columns_.segments.size() > 1) return {};
    return {columns_.segments[0].rows,
            static_cast<size_t>(shape().rows * shape().row_stride_bytes)};
  }

  Tensor read_rows(std::span<const int64_t> rows) const override {
    const RowSegment& segment = find_segment(columns_.segments, rows.front());
    const int64_t count = std::ssize(rows);
    const int64_t stride = shape().row_stride_bytes;
    std::vector<int64_t> own(rows.begin(), rows.end());
    for (int64_t& row : own) row -= segment.first_row;
    if (stream_ == nullptr) {
      Tensor copy = Tensor::matrix(ScalarType::kUInt8, count, stride);
      for (int64_t i = 0; i < count; ++i)
        std::memcpy(copy.view.at(i), segment.rows + own[i] * stride, stride);
      return copy;
    }
    const std::shared_ptr<cuda::Stream> stream = stream_->gpu().new_stream();
    const Tensor places = cuda::copy_to_gpu(view_of(own), *stream);
    const Tensor gathered = cuda::allocate_matrix(ScalarType::kUInt8, count, stride, *stream);
    stream->launch(cuda::CopyKernel{.from = segment.rows,
                                    .to = gathered.view.data,
                                    .rows = count,
                                    .columns = stride,
                                    .element_bytes = 1,
                                    .from_strides = {stride, 1},
                                    .to_strides = {stride, 1},
                                    .from_rows = places.view.as<int64_t>()});
    return cuda::copy_to_host(gathered.view, *stream);
  }

  Write prepare_write(std::vector<int64_t> rows, Tensor bytes) override {
    const RowSegment& segment = find_segment(columns_.segments, rows.front());
    auto* const shard = const_cast<std::byte*>(segment.rows);
    for (int64_t& row : rows) row -= segment.first_row;
    const int64_t stride = shape().row_stride_bytes;
    if (stream_ == nullptr) {
      return [shard, stride, rows = std::move(rows), bytes = std::move(bytes)] {
        for (int64_t i = 0; i < std::ssize(rows); ++i) {
          std::memcpy(shard + rows[i] * stride, bytes.view.data + i * stride, stride);
        }
      };
    }
    const Tensor places = cuda::copy_to_gpu(view_of(rows), *stream_);
    const Tensor staged = cuda::copy_to_gpu(bytes.view, *stream_);
    stream_->synchronize();
    return [stream = stream_, shard, stride, places, staged] {
      constexpr int64_t kWordBytes = 8;  // Rows on a GPU are padded to 16.
      const int64_t words = stride / kWordBytes;
      stream->launch(cuda::CopyKernel{.from = staged.view.data,
                                      .to = shard,
                                      .rows = staged.view.rows(),
                                      .columns = words,
                                      .element_bytes = kWordBytes,
                                      .from_strides = {words, 1},
                                      .to_strides = {words, 1},
                                      .to_rows = places.view.as<int64_t>()});
    };
  }

 private:
  const ResidentColumns columns_;
  cuda::Stream* const stream_;
};

}  // namespace

std::unique_ptr<ShardStore> make_arena_store(ResidentColumns columns, cuda::Stream* stream) {
  return std::make_unique<ArenaStore>(std::move(columns), stream);
}

}  // namespace shardwright
