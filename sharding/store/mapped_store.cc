#include "shardwright/sharding/store/mapped_store.h"

#include <cstring>
#include <utility>

#include "shardwright/core/read_error.h"
#include "shardwright/quant/cpu/row_addresses.h"
#include "shardwright/sharding/spill/row_fetch.h"
#include "shardwright/sharding/store/resident_weights.h"
#include "shardwright/sharding/types/stats.h"

namespace shardwright {
namespace {

constexpr int64_t kRowAlignmentBytes = 4;  // That the kernels need.

// One for each file, however many tables it has. The check before the reads spares most truncations
// a signal, which matters in a program that has installed a handler of its own since.
class FileLoan final : public RowFetch::Loan {
 public:
  FileLoan(const MappedFile& file, const std::string& table) : file_(file), table_(table) {
    check();
  }
  void finish() override { check(); }

 private:
  void check() const {
    try {
      file_.require_intact();
    } catch (const Error& error) {
      throw ReadError(table_ + ": " + error.what());
    }
  }

  const MappedFile& file_;
  const std::string& table_;
};

}  // namespace

MappedStore::MappedStore(FileShard shard, std::vector<const MappedFile*> files,
                         std::shared_ptr<const BackgroundCheck::Rows> check,
                         std::function<void()> keep_checking)
    : FileStore(std::move(shard)),
      files_(std::move(files)),
      check_(std::move(check)),
      keep_checking_(std::move(keep_checking)),
      in_place_{shape()} {
  const TableReader::RowPart& weight = shard_.parts.front();
  if (files_.size() > 1 || shard_.is_cut() || weight.tensor.offset % kRowAlignmentBytes != 0 ||
      weight.stride_bytes % kRowAlignmentBytes != 0) {
    return;
  }
  in_place_.row_stride_bytes = weight.stride_bytes;
  in_place_.segments = segments_of_one_shard(
      shard_.block.row_offset, shard_.block.rows, shape().rows,
      files_.front()->data() + FileShard::offset_of(weight, shard_.block.row_offset));
}

void MappedStore::start(RowFetch& fetch) const {
  for (const MappedFile* file : files_) fetch.loan_from<FileLoan>(file, *file, shard_.table);
  check_->require_sound();
}

// Until the check has read the file, rows may be on disk, and page faults would come one by one.
void MappedStore::prefetch(const TensorView& rows) const {
  keep_checking_();
  for (int64_t i = 0; i < rows.rows(); ++i) {
    const int64_t row = index_at(rows, i);
    for (size_t p = 0; holds(row) && p < files_.size(); ++p) {
      MappedFile::prefetch(files_[p]->data() + FileShard::offset_of(shard_.parts[p], row),
                           shard_.parts[p].bytes);
    }
  }
}

int64_t MappedStore::find_rows(const TensorView& rows, const std::byte** addresses, float* weights,
                               RowFetch* fetch) const {
  start(*fetch);
  if (check_->unchecked_bytes() > 0) prefetch(rows);
  const bool is_in_place = !in_place_.segments.empty();
  int64_t bad_ids = is_in_place ? shardwright::find_rows(in_place_, rows, addresses, weights) : 0;
  if (is_in_place && updated_.empty()) return bad_ids;
  for (int64_t i = 0; i < rows.rows(); ++i) {
    const int64_t row = index_at(rows, i);
    if (!holds(row)) {
      if (!is_in_place) bad_ids += turn_away(row, addresses[i], weights[i]);
    } else if (const std::byte* const updated = updated_.find(row)) {
      addresses[i] = updated;
    } else if (!is_in_place) {
      addresses[i] = gather(row, *fetch);
    }
  }
  return bad_ids;
}

void MappedStore::copy_part(size_t part, int64_t offset, std::span<std::byte> out,
                            RowFetch& /*fetch*/) const {
  std::memcpy(out.data(), files_[part]->data() + offset, out.size());
}

ShardStore::Write MappedStore::prepare_write(std::vector<int64_t> rows, Tensor bytes) {
  constexpr int64_t kStepBytes = int64_t{64} << 20;  // So that many small updates are checked too.
  const int64_t added = updated_.added_bytes(rows);
  if (updated_.bytes() % kStepBytes + added >= kStepBytes) require_host_memory(added + kStepBytes);
  return updated_.prepare_write(rows, std::move(bytes));
}

void MappedStore::add_to(TableStats& stats) const {
  stats.mapped_bytes += shard_.file_bytes();
  stats.unchecked_bytes += check_->unchecked_bytes();
  stats.updated_bytes += updated_.bytes();
}

}  // namespace shardwright
