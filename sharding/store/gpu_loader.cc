#include "shardwright/sharding/store/gpu_loader.h"

#include <cstring>

#include "shardwright/core/error.h"
#include "shardwright/quant/cuda/scratch.h"
#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/quant/row_codec.h"

namespace shardwright {

bool can_quantize_in_place(const TableReader& reader, const ResidentShard& part) {
  if (part.row_device().type == DeviceType::kCpu) return false;
  const std::optional<TensorView> floats = reader.floats_in_memory();
  return floats && floats->device == part.device;
}

void quantize_in_place(const TableReader& reader, const ResidentShard& part) {
  const Shard& shard = part.shard;
  const std::shared_ptr<cuda::Stream> stream = cuda::open_gpu(part.device.index).new_stream();
  cuda::Scratch scratch(*stream);
  uint64_t* first_bad_row = scratch.upload(std::vector{static_cast<uint64_t>(shard.rows)});
  stream->launch(cuda::QuantizeKernel{
      .values =
          cuda::Matrix::of(reader.floats_in_memory()->slice_rows(shard.row_offset, shard.rows)),
      .rows = shard.rows,
      .dim = reader.table().config->embedding_dim,
      .first_column = shard.column_offset,
      .columns = shard.columns,
      .type = reader.table().config->type(),
      .out = part.memory,
      .stride_bytes = part.layout.row_stride_bytes,
      .first_bad_row = first_bad_row});
  const auto bad = static_cast<int64_t>(cuda::download(first_bad_row, 1, *stream).front());
  if (bad == shard.rows) return;
  reader.read_rows(shard.row_offset + bad, 1);  // Throws, saying why.
  refuse("{} changed while it was being quantized", reader.table().label());
}

void upload_rows(DataType type, const TensorView& rows, int64_t first_row,
                 const ResidentShard& part) {
  const Tensor cut = Tensor::matrix(ScalarType::kUInt8, rows.rows(), part.layout.row_stride_bytes);
  std::memset(cut.view.data, 0, cut.view.size_bytes());
  copy_columns({type, part.shard.column_offset, 0, part.shard.columns}, rows, cut.view);
  cuda::copy_anywhere(cut.view, part.rows(first_row, rows.rows()));
}

}  // namespace shardwright
