#include "shardwright/sharding/spill/background_check.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "shardwright/core/read_error.h"
#include "shardwright/quant/table_chunks.h"

namespace shardwright {
namespace {

// It takes a few milliseconds, and gives a small model all the guarantees of loading.
constexpr int64_t kMostBytesCheckedAtOnce = int64_t{8} << 20;

}  // namespace

BackgroundCheck::Rows::Rows(TableReader reader, std::shared_ptr<const Model> model,
                            int64_t first_row, int64_t rows)
    : model_(std::move(model)),
      reader_(std::move(reader)),
      next_row_(first_row),
      end_row_(first_row + rows) {}

int64_t BackgroundCheck::Rows::unchecked_bytes() const {
  return (end_row_ - next_row_) * reader_.source_row_bytes();
}

void BackgroundCheck::Rows::require_sound() const {
  if (has_fault_) throw ReadError(fault_);
}

bool BackgroundCheck::Rows::check_next_chunk() {
  const int64_t begin = next_row_;
  if (has_fault_ || begin == end_row_) return false;
  const int64_t end = std::min(round_up(begin + 1, chunk_rows(reader_)), end_row_);
  reader_.read_rows(begin, end - begin);
  next_row_ = end;
  return true;
}

BackgroundCheck::BackgroundCheck(std::vector<std::shared_ptr<Rows>> shards)
    : shards_(std::move(shards)) {
  std::ranges::stable_sort(shards_, {}, &Rows::unchecked_bytes);
  int64_t bytes = 0;
  for (const std::shared_ptr<Rows>& rows : shards_) {
    bytes += rows->unchecked_bytes();
    while (bytes <= kMostBytesCheckedAtOnce && rows->check_next_chunk()) {
    }
  }
  if (bytes <= kMostBytesCheckedAtOnce) shards_.clear();
  keep_running();
}

// The thread is never joined, because it may be waiting for a disk that gives no answer.
void BackgroundCheck::keep_running() {
  if (has_thread_ || has_thread_.exchange(true) || shards_.empty()) return;
  std::thread([shards = shards_, is_stopped = is_stopped_] {
    for (const std::shared_ptr<Rows>& rows : shards) {
      try {
        while (!*is_stopped && rows->check_next_chunk()) {
        }
      } catch (const std::exception& error) {
        rows->fault_ = error.what();
        rows->has_fault_ = true;
      }
    }
  }).detach();
}

}  // namespace shardwright
