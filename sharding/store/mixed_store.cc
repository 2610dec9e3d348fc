#include "shardwright/sharding/store/mixed_store.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace shardwright {
namespace {

class MixedStore final : public ShardStore {
 public:
  explicit MixedStore(std::vector<StoredRange> ranges)
      : ShardStore(ranges.front().store->shape(), false), ranges_(std::move(ranges)) {}

  bool may_wait() const override {
    return std::ranges::any_of(ranges_, &ShardStore::may_wait, &StoredRange::store);
  }

  // Sorts the rows by their ranges, by counting, and asks each store for its own.
  int64_t find_rows(const TensorView& rows, const std::byte** addresses, float* weights,
                    RowFetch* fetch) const override {
    const int64_t count = rows.rows();
    std::vector<int64_t> places(count);
    std::vector<int64_t> starts(ranges_.size() + 1);
    for (int64_t i = 0; i < count; ++i) ++starts[places[i] = range_of(index_at(rows, i))];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<int64_t> sorted(count);
    for (int64_t i = 0; i < count; ++i) sorted[places[i] = --starts[places[i]]] = index_at(rows, i);

    std::vector<const std::byte*> found(count);
    std::vector<float> kept(count, 1);
    int64_t bad_ids = 0;
    for (size_t r = 0; r < ranges_.size(); ++r) {
      if (starts[r] == starts[r + 1]) continue;
      bad_ids += ranges_[r].store->find_rows(
          view_of(sorted).slice_rows(starts[r], starts[r + 1] - starts[r]), &found[starts[r]],
          &kept[starts[r]], fetch);
    }
    for (int64_t i = 0; i < count; ++i) {
      addresses[i] = found[places[i]];
      if (kept[places[i]] == 0) weights[i] = 0;
    }
    return bad_ids;
  }

  Tensor read_rows(std::span<const int64_t> rows) const override {
    return ranges_[range_of(rows.front())].store->read_rows(rows);
  }

  Write prepare_write(std::vector<int64_t> rows, Tensor bytes) override {
    ShardStore& store = *ranges_[range_of(rows.front())].store;
    return store.prepare_write(std::move(rows), std::move(bytes));
  }

  void add_to(TableStats& stats) const override {
    for (const StoredRange& range : ranges_) range.store->add_to(stats);
  }

 private:
  int64_t range_of(int64_t row) const {
    return std::ranges::upper_bound(ranges_, std::max<int64_t>(row, 0), {},
                                    &StoredRange::first_row) -
           ranges_.begin() - 1;
  }

  const std::vector<StoredRange> ranges_;
};

}  // namespace

std::unique_ptr<ShardStore> make_mixed_store(std::vector<StoredRange> ranges) {
  return std::make_unique<MixedStore>(std::move(ranges));
}

}  // namespace shardwright
