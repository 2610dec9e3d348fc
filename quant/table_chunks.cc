#include "shardwright/quant/table_chunks.h"

#include <algorithm>
#include <bit>

#include "shardwright/core/arithmetic.h"

namespace shardwright {
namespace {

// Enough for fast reads, and little enough to stay in cache while it is quantized or copied.
constexpr int64_t kChunkBytes = int64_t{512} << 10;

// A chunk is then exactly what one checksum of a checkpoint covers (formats/checksum.h). A smaller
// one would have the file read twice.
int64_t chunk_rows(const TableReader& reader) {
  const auto rows = static_cast<uint64_t>(kChunkBytes / reader.weight_row_bytes());
  return static_cast<int64_t>(std::bit_floor(std::max<uint64_t>(rows, 1)));
}

}  // namespace

TableChunks::TableChunks(std::span<const TableReader> readers) : readers_(readers) {
  for (const TableReader& reader : readers) {
    const int64_t rows = reader.table().config->rows();
    first_chunks_.push_back(size() + ceil_div(rows, chunk_rows(reader)));
    source_bytes_ = saturating_add(source_bytes_, saturating_mul(rows, reader.source_row_bytes()));
  }
}

TableChunk TableChunks::operator[](int64_t number) const {
  const size_t table = std::ranges::upper_bound(first_chunks_, number) - first_chunks_.begin() - 1;
  const int64_t rows = chunk_rows(readers_[table]);
  const int64_t first_row = (number - first_chunks_[table]) * rows;
  return {number, table, first_row,
          std::min(rows, readers_[table].table().config->rows() - first_row)};
}

void TableChunks::for_each(Executor& executor, const ProgressCallback& progress,
                           const std::function<void(const TableChunk&)>& body) const {
  ProgressCounter counter(progress, source_bytes_);
  executor.parallel_for(size(), [&](int64_t number) {
    const TableChunk chunk = (*this)[number];
    body(chunk);
    counter.add(chunk.rows * readers_[chunk.table].source_row_bytes());
  });
}

}  // namespace shardwright
