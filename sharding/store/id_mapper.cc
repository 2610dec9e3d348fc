#include "shardwright/sharding/store/id_mapper.h"

#include <vector>

#include "shardwright/core/id_space.h"
#include "shardwright/quant/cuda/transfer.h"

namespace shardwright {
namespace {

class IdentityMapper final : public IdMapper {
 public:
  TensorView map(const TensorView& ids, std::span<int64_t> /*buffer*/) const override {
    return ids;
  }
};

class PruningMapper final : public IdMapper {
 public:
  PruningMapper(const TensorView& remapping, cuda::Stream* stream)
      : remapping_(remapping), space_{IdMapKind::kPruning, remapping.rows()}, stream_(stream) {}

  TensorView map(const TensorView& ids, std::span<int64_t> buffer) const override {
    const Tensor fetched = stream_ == nullptr ? Tensor() : fetch_entries(ids);
    for (int64_t i = 0; i < ids.rows(); ++i) {
      const int64_t id = index_at(ids, i);
      if (!space_.contains(id)) {
        buffer[i] = space_.is_bad(id) ? kBadRow : kPrunedId;
      } else {
        buffer[i] = stream_ == nullptr ? index_at(remapping_, id) : index_at(fetched.view, i);
      }
    }
    return TensorView::vector(std::as_bytes(buffer).data(), ScalarType::kInt64, ids.rows());
  }

 private:
  static constexpr int64_t kBadRow = -2;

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

}  // namespace

std::unique_ptr<IdMapper> make_identity_mapper() { return std::make_unique<IdentityMapper>(); }

std::unique_ptr<IdMapper> make_pruning_mapper(const TensorView& remapping, cuda::Stream* stream) {
  return std::make_unique<PruningMapper>(remapping, stream);
}

}  // namespace shardwright
