#include "shardwright/sharding/store/disk_store.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "shardwright/core/error.h"
#include "shardwright/core/text.h"
#include "shardwright/sharding/spill/row_fetch.h"
#include "shardwright/sharding/types/stats.h"

namespace shardwright {

class DiskStore::Loan final : public RowFetch::Loan {
 public:
  explicit Loan(const DiskStore& store) : store_(store), reader_(store.cache_) {}

  int64_t find_rows(const TensorView& rows, const std::byte** addresses, float* weights,
                    RowFetch& fetch) {
    found_ += rows.rows();
    int64_t bad_ids = 0;
    int64_t i = 0;
    for (int64_t absent = reader_.find(rows, addresses); absent > 0; --absent, ++i) {
      while (addresses[i] != nullptr) ++i;
      if (const int64_t row = index_at(rows, i); store_.holds(row)) {
        addresses[i] = find_uncached(row, fetch);
      } else {
        bad_ids += store_.turn_away(row, addresses[i], weights[i]);
        --found_;
      }
    }
    return bad_ids;
  }

  void finish() override {
    store_.cache_.admit(misses_);
    store_.hits_.fetch_add(found_ - std::ssize(misses_), std::memory_order_relaxed);
    store_.misses_.fetch_add(std::ssize(misses_), std::memory_order_relaxed);
  }

 private:
  const std::byte* find_uncached(int64_t row, RowFetch& fetch) {
    if (const std::byte* const updated = store_.updated_.find(row)) return updated;
    fetch.mark_pending();
    const auto [entry, is_new] = miss_of_row_.try_emplace(row, misses_.size());
    if (is_new) misses_.push_back({row, store_.gather(row, fetch)});
    RowCache::Miss& miss = misses_[entry->second];
    miss.recurred = !is_new;
    return miss.bytes;
  }

  const DiskStore& store_;
  const RowCache::Reader reader_;
  int64_t found_ = 0;
  std::vector<RowCache::Miss> misses_;
  std::unordered_map<int64_t, size_t> miss_of_row_;
};

DiskStore::DiskStore(FileShard shard, std::byte* memory, const CacheLayout& layout,
                     DiskShards& shared, int64_t chunk_rows)
    : FileStore(std::move(shard)),
      shared_(shared),
      cache_(memory, layout, shard_.block, shape().row_stride_bytes),
      spare_cache_bytes_(cache_.usable_bytes() / 2) {
  auto* checksums = reinterpret_cast<uint32_t*>(memory + layout.records_offset);
  const Block& block = shard_.block;
  for (const TableReader::RowPart& part : shard_.parts) {
    const DiskRange::Bounds bounds{FileShard::offset_of(part, block.row_offset),
                                   FileShard::offset_of(part, block.row_offset + block.rows),
                                   part.tensor.offset, chunk_rows * part.stride_bytes};
    checksums +=
        ranges_.emplace_back(shared.io, part.tensor.file, bounds, checksums, shard_.table).pages();
  }
}

void DiskStore::record(int64_t first_row, const TensorView& rows) const {
  for (size_t p = 0; p < ranges_.size(); ++p) {
    const TableReader::RowPart& part = shard_.parts[p];
    const Tensor apart = ranges_.size() == 1
                             ? Tensor{}
                             : contiguous_copy(rows.slice_columns(part.offset_bytes, part.bytes));
    ranges_[p].record(FileShard::offset_of(part, first_row),
                      std::span(ranges_.size() == 1 ? rows.data : apart.view.data,
                                rows.rows() * part.stride_bytes));
  }
}

int64_t DiskStore::find_rows(const TensorView& rows, const std::byte** addresses, float* weights,
                             RowFetch* fetch) const {
  return fetch->loan_from<Loan>(this, *this).find_rows(rows, addresses, weights, *fetch);
}

void DiskStore::copy_part(size_t part, int64_t offset, std::span<std::byte> out,
                          RowFetch& fetch) const {
  fetch.read(ranges_[part], offset, out);
  fetch.mark_pending();
}

ShardStore::Write DiskStore::prepare_write(std::vector<int64_t> rows, Tensor bytes) {
  const int64_t before = updated_.bytes();
  const int64_t after = before + updated_.added_bytes(rows);
  const int64_t from_cache =
      std::min(after, spare_cache_bytes_) - std::min(before, spare_cache_bytes_);
  const int64_t from_spare = after - before - from_cache;
  if (from_spare > shared_.spare_bytes) {
    fail(ErrorKind::kUnavailable,
         "{}: with this update, a shard on disk would keep {} of updated rows in memory, but has "
         "room for {}; reload a checkpoint that has them, or give it a larger cache",
         shard_.table, format_bytes(after), format_bytes(after - from_spare + shared_.spare_bytes));
  }
  cache_.give_up(from_cache);
  shared_.spare_bytes -= from_spare;
  Write write = updated_.prepare_write(rows, bytes);
  return [this, write = std::move(write), rows = std::move(rows), bytes = std::move(bytes)] {
    write();
    for (int64_t i = 0; i < std::ssize(rows); ++i) cache_.overwrite(rows[i], bytes.view.at(i));
  };
}

void DiskStore::add_to(TableStats& stats) const {
  stats.cache_hits += hits_;
  stats.cache_misses += misses_;
  stats.spilled_bytes += shard_.block.rows * shape().row_stride_bytes;
  stats.updated_bytes += updated_.bytes();
}

}  // namespace shardwright
