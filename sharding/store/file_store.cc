#include "shardwright/sharding/store/file_store.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "shardwright/quant/cpu/row_addresses.h"
#include "shardwright/sharding/spill/row_fetch.h"

namespace shardwright {

int64_t FileShard::file_bytes() const {
  int64_t bytes = 0;
  for (const TableReader::RowPart& part : parts) bytes += block.rows * part.stride_bytes;
  return bytes;
}

FileStore::FileStore(FileShard shard)
    : ShardStore(shard.shape, false),
      shard_(std::move(shard)),
      updated_(shard_.block.rows, shape().row_stride_bytes) {}

int64_t FileStore::turn_away(int64_t row, const std::byte*& address, float& weight) const {
  address = zero_row();
  weight = 0;
  return row < kPrunedId || row >= shape().rows ? 1 : 0;
}

const std::byte* FileStore::gather(int64_t row, RowFetch& fetch) const {
  const std::span<std::byte> stored = fetch.allocate(shape().row_stride_bytes);
  const std::span<std::byte> whole =
      shard_.is_cut() ? fetch.allocate(row_bytes(shape().type, shard_.embedding_dim)) : stored;
  for (size_t p = 0; p < shard_.parts.size(); ++p) {
    const TableReader::RowPart& part = shard_.parts[p];
    copy_part(p, FileShard::offset_of(part, row), whole.subspan(part.offset_bytes, part.bytes),
              fetch);
  }
  if (shard_.is_cut()) {
    fetch.cut({shape().type, shard_.block.column_offset, 0, shard_.block.columns}, whole, stored);
    fetch.mark_pending();
  }
  return stored.data();
}

Tensor FileStore::read_rows(std::span<const int64_t> rows) const {
  constexpr int64_t kRoundBytes = int64_t{1} << 20;
  Tensor copy = Tensor::matrix(ScalarType::kUInt8, std::ssize(rows), shape().row_stride_bytes);
  std::memset(copy.view.data, 0, copy.view.size_bytes());
  RowFetch fetch;
  std::vector<const std::byte*> addresses;
  for (int64_t done = 0; done < std::ssize(rows); addresses.clear()) {
    start(fetch);
    for (const int64_t row : rows.subspan(done)) {
      const std::byte* const updated = updated_.find(row);
      addresses.push_back(updated != nullptr ? updated : gather(row, fetch));
      if (fetch.bytes() >= kRoundBytes) break;
    }
    if (const auto ticket = fetch.submit()) fetch.wait(*ticket);
    for (const std::byte* address : addresses) {
      std::memcpy(copy.view.at(done++), address, row_bytes(shape().type, shape().columns));
    }
    fetch.finish();
  }
  return copy;
}

}  // namespace shardwright
