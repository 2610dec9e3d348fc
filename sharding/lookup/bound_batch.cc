#include "shardwright/sharding/lookup/bound_batch.h"

#include <unordered_map>
#include <unordered_set>

#include <fmt/format.h>

#include "shardwright/core/error.h"

namespace shardwright {

void BoundBatch::bind(const Batch& batch) { bind_with(batch, measure_batch); }

void BoundBatch::bind_outline(const Batch& batch) { bind_with(batch, outline_batch); }

void BoundBatch::bind_with(const Batch& batch, void (*measure)(const Batch&, BatchShape&)) {
  batch_ = &batch;
  if (feature_keys_.empty() || batch.keys != matched_keys_) match_keys();
  measure(batch, shape_);
  if (plan_->layout->expand) require_samples(batch, shape_);
  check_outputs();
}

void BoundBatch::match_keys() {
  constexpr size_t kRepeated = SIZE_MAX;
  const std::vector<std::string>& keys = batch_->keys;
  std::unordered_map<std::string_view, size_t> indices;
  for (size_t k = 0; k < keys.size(); ++k) {
    if (const auto [entry, is_new] = indices.try_emplace(keys[k], k); !is_new) {
      entry->second = kRepeated;
    }
  }
  std::vector<size_t> feature_keys(plan_->features.size());
  for (const OutputLookup& output : plan_->outputs) {
    const std::string_view name = plan_->features[output.feature];
    const auto found = indices.find(name);
    if (found == indices.end()) {
      std::vector<std::string_view> unused(keys.begin(), keys.end());
      const std::unordered_set<std::string_view> used(plan_->features.begin(),
                                                      plan_->features.end());
      std::erase_if(unused, [&](std::string_view key) { return used.contains(key); });
      refuse("the batch has no key {}, which {} reads{}", in_quotes(name),
             output.table->table.label(), did_you_mean(name, unused));
    }
    if (found->second == kRepeated) refuse("the batch has key {} twice", in_quotes(name));
    feature_keys[output.feature] = found->second;
  }
  feature_keys_.clear();  // Stale if the next line throws.
  matched_keys_ = keys;
  feature_keys_ = std::move(feature_keys);
}

void BoundBatch::check_outputs() const {
  for (const OutputLookup& output : plan_->outputs) {
    if (output.routing().has_weights && !batch_->weights) {
      refuse("{} is weighted, but the batch has no weights", output.table->table.label());
    }
    const KeyRange& range = range_of(output.feature);
    if (range.longest_bag <= output.longest_bag) continue;
    const BagLengths lengths(*batch_);
    int64_t bag = 0;
    while (lengths[range.first_bag + bag] <= output.longest_bag) ++bag;
    refuse(
        "feature {}, {}: it has {} ids, but {} has position weights for {} (max_feature_lengths)",
        in_quotes(plan_->features[output.feature]), name_bag(output.feature, bag),
        lengths[range.first_bag + bag], output.table->table.label(), output.longest_bag);
  }
}

int64_t BoundBatch::rows_of(size_t matrix) const {
  const OutputLayout& layout = *plan_->layout;
  const std::vector<size_t>& features = plan_->matrix_features[matrix];
  const KeyRange& first = range_of(features.front());
  if (layout.matrices[matrix].is_sequence) {
    if (!is_expanded(features.front())) return first.ids;
    const BagLengths lengths(*batch_);
    int64_t ids = 0;
    for (int64_t sample = 0; sample < samples(); ++sample) {
      ids += lengths[first.first_bag + bag_of_sample(*batch_, key_of(features.front()), sample)];
    }
    return ids;
  }
  if (layout.expand) return samples();
  for (const size_t feature : features) {
    if (range_of(feature).bags == first.bags) continue;
    refuse(
        "output group {} is not expanded, so its keys need equally many bags, but {} has {} and "
        "{} has {}",
        in_quotes(layout.matrices[matrix].name), in_quotes(plan_->features[features.front()]),
        first.bags, in_quotes(plan_->features[feature]), range_of(feature).bags);
  }
  return first.bags;
}

std::vector<int64_t> BoundBatch::output_rows() const {
  std::vector<int64_t> rows(plan_->layout->matrices.size());
  for (size_t m = 0; m < rows.size(); ++m) rows[m] = rows_of(m);
  return rows;
}

Tensor BoundBatch::sequence_lengths(size_t matrix) const {
  const size_t feature = plan_->matrix_features[matrix].front();
  const KeyRange& range = range_of(feature);
  const bool expanded = is_expanded(feature);
  const BagLengths lengths(*batch_);
  Tensor result = Tensor::vector(ScalarType::kInt64, expanded ? samples() : range.bags);
  for (int64_t row = 0; row < result.view.rows(); ++row) {
    const int64_t bag = expanded ? bag_of_sample(*batch_, key_of(feature), row) : row;
    result.view.as<int64_t>()[row] = lengths[range.first_bag + bag];
  }
  return result;
}

std::string BoundBatch::name_bag(size_t feature, int64_t bag) const {
  return fmt::format("{} {}", range_of(feature).is_indexed || samples() < 0 ? "bag" : "sample",
                     bag);
}

int64_t BoundBatch::count_bad_ids() const {
  int64_t bad_ids = 0;
  for (const OutputLookup& output : plan_->outputs) bad_ids += count_bad_ids(output);
  return bad_ids;
}

int64_t BoundBatch::count_bad_ids(const OutputLookup& output) const {
  const KeyRange& range = range_of(output.feature);
  const IdSpace space = output.table->ids;
  const TensorView ids = batch_->values.slice_rows(range.first_id, range.ids);
  int64_t bad_ids = 0;
  for_each_index(ids, [&](int64_t id) { bad_ids += space.is_bad(id) ? 1 : 0; });
  return bad_ids;
}

void BoundBatch::refuse_bad_id() const {
  const BagLengths lengths(*batch_);
  for (const OutputLookup& output : plan_->outputs) {
    const KeyRange& range = range_of(output.feature);
    const TableShards& table = *output.table;
    const bool lacks_map =
        table.ids.ids_are_rows && table.table.config->num_embeddings != table.ids.id_count;
    int64_t i = range.first_id;
    for (int64_t bag = 0; bag < range.bags; ++bag) {
      for (const int64_t end = i + lengths[range.first_bag + bag]; i < end; ++i) {
        const int64_t id = index_at(batch_->values, i);
        if (!table.ids.is_bad(id)) continue;
        refuse("feature {}, {}: id {} is outside {}, whose ids are 0 to {}, or -1 for none{}",
               in_quotes(plan_->features[output.feature]), name_bag(output.feature, bag), id,
               table.table.label(), table.ids.last_id(),
               lacks_map ? " (it is pruned, and its checkpoint has no index_remapping)" : "");
      }
    }
  }
  refuse("the batch's ids changed while they were being looked up");
}

}  // namespace shardwright
