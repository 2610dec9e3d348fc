// Streams tables through an executor in bounded pieces.

#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "shardwright/core/executor.h"
#include "shardwright/core/progress.h"
#include "shardwright/quant/table_reader.h"

namespace shardwright {

struct TableChunk {
  int64_t number = 0;  // Among all chunks, which are in table order, then row order.
  size_t table = 0;    // Among the readers.
  int64_t first_row = 0;
  int64_t rows = 0;
};

// Of each chunk of the table but its last.
int64_t chunk_rows(const TableReader& reader);

// The readers must outlive it.
class TableChunks {
 public:
  explicit TableChunks(std::span<const TableReader> readers);

  int64_t size() const { return first_chunks_.back(); }
  TableChunk operator[](int64_t number) const;

  // Calls `body` once for each chunk, from several threads.
  void for_each(Executor& executor, const ProgressCallback& progress,
                const std::function<void(const TableChunk&)>& body) const;

 private:
  std::span<const TableReader> readers_;
  std::vector<int64_t> first_chunks_ = {0};  // Of each table, and then the total.
  int64_t source_bytes_ = 0;
};

// Throws if the source has two tied tables under their own names, with rows that differ. `readers`
// are those of open_tables().
void require_tied_weights_equal(const Model& model, std::span<const TableReader> readers,
                                Executor& executor);

}  // namespace shardwright
