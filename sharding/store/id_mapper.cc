#include "shardwright/sharding/store/id_mapper.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <vector>

#include "shardwright/core/id_space.h"
#include "shardwright/quant/cuda/transfer.h"

namespace shardwright {
namespace {

constexpr int64_t kBadRow = -2;

TensorView first_rows(std::span<const int64_t> buffer, int64_t count) {
  return view_of(buffer.first(count));
}

class IdentityMapper final : public IdMapper {
 public:
  IdentityMapper() : IdMapper(true) {}

  TensorView map(const TensorView& ids, std::span<int64_t> /*buffer*/,
                 bool /*counts_misses*/) const override {
    return ids;
  }
};

class PruningMapper final : public IdMapper {
 public:
  PruningMapper(const TensorView& remapping, cuda::Stream* stream)
      : remapping_(remapping), space_{false, remapping.rows()}, stream_(stream) {}

  TensorView map(const TensorView& ids, std::span<int64_t> buffer,
                 bool /*counts_misses*/) const override {
    const Tensor fetched = stream_ == nullptr ? Tensor() : fetch_entries(ids);
    for (int64_t i = 0; i < ids.rows(); ++i) {
      const int64_t id = index_at(ids, i);
      if (!space_.contains(id)) {
        buffer[i] = space_.is_bad(id) ? kBadRow : kPrunedId;
      } else {
        buffer[i] = stream_ == nullptr ? index_at(remapping_, id) : index_at(fetched.view, i);
      }
    }
    return first_rows(buffer, ids.rows());
  }

 private:
  Tensor fetch_entries(const TensorView& ids) const {
    std::vector<int64_t> entries(ids.rows());
    for (int64_t i = 0; i < ids.rows(); ++i) {
      if (space_.contains(index_at(ids, i))) entries[i] = index_at(ids, i);
    }
    const Tensor wanted = cuda::copy_to_gpu(view_of(entries), *stream_);
    const Tensor rows = cuda::allocate_matrix(remapping_.type, ids.rows(), 1, *stream_);
    stream_->launch(cuda::CopyKernel{.from = remapping_.data,
                                     .to = rows.view.data,
                                     .rows = ids.rows(),
                                     .columns = 1,
                                     .element_bytes = element_bytes(remapping_.type),
                                     .from_strides = {1, 1},
                                     .to_strides = {1, 1},
                                     .from_rows = wanted.view.as<int64_t>()});
    return cuda::copy_to_host(rows.view, *stream_);
  }

  const TensorView remapping_;
  const IdSpace space_;
  cuda::Stream* const stream_;
};

class RawIdMapper final : public IdMapper {
 public:
  explicit RawIdMapper(const IdIndex& index) : index_(index) {}

  TensorView map(const TensorView& ids, std::span<int64_t> buffer,
                 bool counts_misses) const override {
    const int64_t count = ids.rows();
    if (index_.header->kind == IdMapKind::kModulo) {
      for (int64_t i = 0; i < count; ++i)
        buffer[i] = floor_mod(index_at(ids, i), index_.header->rows);
      return first_rows(buffer, count);
    }
    uint64_t misses = 0;
    for (int64_t first = 0; first < count; first += kIdsAtOnce) {
      misses +=
          map_some(ids.slice_rows(first, std::min(kIdsAtOnce, count - first)), &buffer[first]);
    }
    if (counts_misses && misses > 0) {
      std::atomic_ref(index_.header->misses).fetch_add(misses, std::memory_order_relaxed);
    }
    return first_rows(buffer, count);
  }

 private:
  static constexpr int64_t kIdsAtOnce = 512;
  static constexpr int64_t kIdsAhead = 48;  // Of the one being read, when its bucket is prefetched.

  // Returns the misses. The first pass reads one bucket for each id, and has no branch that depends
  // on it, so that its cache misses overlap. The last takes the few ids that were not there.
  int64_t map_some(const TensorView given, int64_t* rows) const {
    const IdIndex index = index_;
    const int64_t count = given.rows();
    std::array<int64_t, kIdsAtOnce> ids;
    std::array<int64_t, kIdsAtOnce> buckets;
    for (int64_t ahead = 0; ahead < count + kIdsAhead; ++ahead) {
      if (ahead < count) {
        ids[ahead] = index_at(given, ahead);
        buckets[ahead] = index.first_bucket_of(ids[ahead]);
        __builtin_prefetch(index.buckets + buckets[ahead], 0, 2);
      }
      const int64_t i = ahead - kIdsAhead;
      if (i < 0) continue;
      const IdBucket& bucket = index.buckets[buckets[i]];
      rows[i] = bucket.row_of(ids[i]);
      const int is_elsewhere = rows[i] < 0 ? 1 : 0;
      __builtin_prefetch(&bucket + (is_elsewhere & bucket.has_overflowed), 0, 2);
    }
    std::array<int64_t, kIdsAtOnce> others;
    int64_t other_count = 0;
    for (int64_t i = 0; i < count; ++i) {
      others[other_count] = i;
      other_count += rows[i] < 0 ? 1 : 0;
    }
    int64_t misses = 0;
    for (const int64_t i : std::span(others).first(other_count)) {
      rows[i] = index.find(ids[i], buckets[i]);
      if (rows[i] >= 0) continue;
      if (index.takes(ids[i])) {
        rows[i] = index.row_of_miss(ids[i]);
        ++misses;
      } else if (ids[i] != kPrunedId) {
        rows[i] = kBadRow;
      }
    }
    return misses;
  }

  const IdIndex index_;
};

}  // namespace

std::unique_ptr<IdMapper> make_raw_id_mapper(const IdIndex& index) {
  return std::make_unique<RawIdMapper>(index);
}

std::unique_ptr<IdMapper> make_identity_mapper() { return std::make_unique<IdentityMapper>(); }

std::unique_ptr<IdMapper> make_pruning_mapper(const TensorView& remapping, cuda::Stream* stream) {
  return std::make_unique<PruningMapper>(remapping, stream);
}

}  // namespace shardwright
