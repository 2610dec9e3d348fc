// A batch matched to a plan: checked, and with each feature's key found.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardwright/core/batch.h"
#include "shardwright/core/batch_shape.h"
#include "shardwright/sharding/lookup/lookup_plan.h"

namespace shardwright {

// Calls body(element) for each element of an int32 or int64 vector. For hot loops.
template <typename Body>
void for_each_index(const TensorView& vector, const Body& body) {
  const auto visit = [&](const auto* elements) {
    const int64_t step = vector.strides[0];
    for (int64_t i = 0, count = vector.rows(); i < count; ++i) body(int64_t{elements[i * step]});
  };
  vector.type == ScalarType::kInt64 ? visit(vector.as<int64_t>()) : visit(vector.as<int32_t>());
}

// Serves one call at a time and is then reused, so that in steady state it allocates nothing.
class BoundBatch {
 public:
  explicit BoundBatch(const LookupPlan& plan) : plan_(&plan) {}

  // Throws if the batch is unsound or lacks something that the plan needs. It does not look at
  // ids: the lookups do that as they read them. `batch` must outlive the calls below.
  void bind(const Batch& batch);

  // The same for a batch on any device, as far as outline_batch() sees.
  void bind_outline(const Batch& batch);

  const BatchShape& shape() const { return shape_; }
  const Batch& batch() const { return *batch_; }
  int64_t samples() const { return shape_.samples; }
  size_t key_of(size_t feature) const { return feature_keys_[feature]; }
  const KeyRange& range_of(size_t feature) const { return shape_.keys[key_of(feature)]; }
  // Whether the feature's bags reach the output through inverse indices.
  bool is_expanded(size_t feature) const {
    return plan_->layout->expand && range_of(feature).is_indexed;
  }

  int64_t rows_of(size_t matrix) const;
  std::vector<int64_t> output_rows() const;  // Of every matrix.
  Tensor sequence_lengths(size_t matrix) const;

  // Reads every id, for a caller that must know before any is looked up. An id counts once for each
  // table that reads it.
  int64_t count_bad_ids() const;
  int64_t count_bad_ids(const OutputLookup& output) const;

  // Throws for the first id that is out of range, which is the same under every plan.
  [[noreturn]] void refuse_bad_id() const;

 private:
  void bind_with(const Batch& batch, void (*measure)(const Batch&, BatchShape&));
  void match_keys();
  void check_outputs() const;
  // "sample 3", or "bag 3" where bags are not samples.
  std::string name_bag(size_t feature, int64_t bag) const;

  const LookupPlan* plan_;
  const Batch* batch_ = nullptr;
  BatchShape shape_;
  std::vector<std::string> matched_keys_;  // What feature_keys_ holds for. Most callers repeat it.
  std::vector<size_t> feature_keys_;
};

}  // namespace shardwright
