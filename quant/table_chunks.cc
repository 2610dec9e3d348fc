#include "shardwright/quant/table_chunks.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/error.h"
#include "shardwright/core/interrupt.h"
#include "shardwright/core/ties.h"

namespace shardwright {
namespace {

// Enough for fast reads, and little enough to stay in cache while it is quantized or copied.
constexpr int64_t kChunkBytes = int64_t{512} << 10;

}  // namespace

// A chunk is then exactly what one checksum of a checkpoint covers (formats/checksum.h). A smaller
// one would have the file read twice.
int64_t chunk_rows(const TableReader& reader) {
  const auto rows = static_cast<uint64_t>(kChunkBytes / reader.weight_row_bytes());
  return static_cast<int64_t>(std::bit_floor(std::max<uint64_t>(rows, 1)));
}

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
    check_interrupt();
    const TableChunk chunk = (*this)[number];
    body(chunk);
    counter.add(chunk.rows * readers_[chunk.table].source_row_bytes());
  });
}

void require_tied_weights_equal(const Model& model, std::span<const TableReader> readers,
                                Executor& executor) {
  const std::vector<size_t> owners = tie_owners(model);
  for (size_t t = 0; t < readers.size(); ++t) {
    const TableReader& own = readers[t];
    const TableReader& owner = readers[owners[t]];
    if (own.tensor_names().front() == owner.tensor_names().front()) continue;
    const TableConfig& config = *own.table().config;
    TableChunks(readers.subspan(t, 1)).for_each(executor, {}, [&](const TableChunk& chunk) {
      const Tensor a = own.read_rows(chunk.first_row, chunk.rows);
      const Tensor b = owner.read_rows(chunk.first_row, chunk.rows);
      for (int64_t r = 0; r < chunk.rows; ++r) {
        if (std::memcmp(a.view.at(r), b.view.at(r),
                        row_bytes(config.type(), config.embedding_dim)) == 0)
          continue;
        refuse(
            "{} is tied to {}, but their tensors {} and {} differ in row {}; untie them, or leave "
            "one tensor out",
            own.table().label(), owner.table().label(), in_quotes(own.tensor_names().front()),
            in_quotes(owner.tensor_names().front()), chunk.first_row + r);
      }
    });
  }
}

}  // namespace shardwright
