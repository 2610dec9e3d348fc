#include "shardwright/core/batch_ops.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/batch_shape.h"
#include "shardwright/core/error.h"
#include "shardwright/core/limits.h"

namespace shardwright {
namespace {

// Assembles a batch, key by key, from bags of other batches.
class BatchBuilder {
 public:
  explicit BatchBuilder(bool weighted) : weighted_(weighted) {}

  void begin_key(const std::string& key) {
    result_.keys.push_back(key);
    result_.stride_per_key.push_back(0);
  }

  int64_t bags_in_key() const { return result_.stride_per_key.back(); }

  void add_bags(const Batch& from, const KeyRange& range) {
    const BagLengths lengths(from);
    for (int64_t bag = 0; bag < range.bags; ++bag) {
      lengths_.push_back(lengths[range.first_bag + bag]);
    }
    for (int64_t i = range.first_id; i < range.first_id + range.ids; ++i) {
      values_.push_back(index_at(from.values, i));
      if (weighted_) weights_.push_back(float_at(*from.weights, i));
    }
    result_.stride_per_key.back() += range.bags;
  }

  void add_sample(int64_t bag) { inverse_.push_back(bag); }

  // `indexed_samples` is the number of add_sample() calls per key, if the batch is to have them.
  Batch finish(std::optional<int64_t> indexed_samples) && {
    result_.values = result_.own(std::move(values_));
    result_.lengths = result_.own(std::move(lengths_));
    if (weighted_) result_.weights = result_.own(std::move(weights_));
    if (indexed_samples) {
      result_.inverse_indices =
          TensorView::matrix(result_.own(std::move(inverse_)).data, ScalarType::kInt64,
                             std::ssize(result_.keys), *indexed_samples);
    }
    return std::move(result_);
  }

 private:
  bool weighted_;
  Batch result_;
  std::vector<int64_t> values_;
  std::vector<int64_t> lengths_;
  std::vector<float> weights_;
  std::vector<int64_t> inverse_;
};

// Keys [begin, end), sharing the ids.
Batch slice_keys(const Batch& batch, const BatchShape& shape, size_t begin, size_t end) {
  Batch slice{.owners = batch.owners};
  KeyRange all = begin < end ? KeyRange{shape.keys[begin].first_bag, 0, shape.keys[begin].first_id}
                             : KeyRange{};
  for (size_t k = begin; k < end; ++k) {
    slice.keys.push_back(batch.keys[k]);
    if (!batch.stride_per_key.empty()) slice.stride_per_key.push_back(shape.keys[k].bags);
    all.bags += shape.keys[k].bags;
    all.ids += shape.keys[k].ids;
  }
  slice.values = batch.values.slice_rows(all.first_id, all.ids);
  if (batch.weights) slice.weights = batch.weights->slice_rows(all.first_id, all.ids);
  if (batch.lengths) {
    slice.lengths = batch.lengths->slice_rows(all.first_bag, all.bags);
  } else {
    const BagLengths source(batch);
    std::vector<int64_t> lengths(all.bags);
    for (int64_t bag = 0; bag < all.bags; ++bag) lengths[bag] = source[all.first_bag + bag];
    slice.lengths = slice.own(std::move(lengths));
  }
  if (batch.inverse_indices) {
    slice.inverse_indices = batch.inverse_indices->slice_rows(static_cast<int64_t>(begin),
                                                              static_cast<int64_t>(end - begin));
  }
  return slice;
}

// For each key of `first`, its index in `other`, which is batch number `number`.
std::vector<size_t> match_keys(const Batch& first, const Batch& other, size_t number) {
  std::vector<size_t> indices(first.keys.size());
  std::iota(indices.begin(), indices.end(), size_t{0});
  if (other.keys == first.keys) return indices;
  std::unordered_map<std::string_view, size_t> known;
  for (size_t k = 0; k < other.keys.size(); ++k) known.emplace(other.keys[k], k);
  for (size_t k = 0; k < first.keys.size(); ++k) {
    const auto found = known.find(first.keys[k]);
    if (found == known.end()) {
      refuse("batch {} lacks key {}, which batch 0 has", number, in_quotes(first.keys[k]));
    }
    indices[k] = found->second;
  }
  if (other.keys.size() != first.keys.size()) {
    refuse("batch {} has {}, but batch 0 has {}", number, counted(std::ssize(other.keys), "key"),
           first.keys.size());
  }
  return indices;
}

}  // namespace

Batch make_batch(const std::vector<KeyBags>& keys) {
  const bool weighted = std::ranges::any_of(keys, [](auto& key) { return !key.weights.empty(); });
  Batch batch;
  std::vector<int64_t> values;
  std::vector<int64_t> lengths;
  std::vector<float> weights;
  for (const KeyBags& key : keys) {
    const auto size = [](const auto& bag) { return bag.size(); };
    if (!key.weights.empty() && !std::ranges::equal(key.bags, key.weights, {}, size, size)) {
      refuse("key {}: it needs one weight for each id of each bag", in_quotes(key.key));
    }
    batch.keys.push_back(key.key);
    batch.stride_per_key.push_back(std::ssize(key.bags));
    for (const std::vector<int64_t>& bag : key.bags) {
      values.insert(values.end(), bag.begin(), bag.end());
      lengths.push_back(std::ssize(bag));
    }
    for (const auto& bag : key.weights) weights.insert(weights.end(), bag.begin(), bag.end());
    if (weighted) weights.resize(values.size(), 1.0F);
  }
  batch.values = batch.own(std::move(values));
  batch.lengths = batch.own(std::move(lengths));
  if (weighted) batch.weights = batch.own(std::move(weights));
  return batch;
}

size_t find_key(const Batch& batch, std::string_view key) {
  const auto found = std::ranges::find(batch.keys, key);
  if (found != batch.keys.end()) return found - batch.keys.begin();
  const std::vector<std::string_view> known(batch.keys.begin(), batch.keys.end());
  refuse("the batch has no key {}{}", in_quotes(key), did_you_mean(key, known));
}

Batch permute_keys(const Batch& batch, std::span<const size_t> indices) {
  const BatchShape shape = measure_batch(batch);
  bool consecutive = true;
  for (size_t i = 0; i < indices.size(); ++i) {
    if (indices[i] >= batch.keys.size()) {
      refuse("there is no key {} in a batch of {}", static_cast<int64_t>(indices[i]),
             counted(std::ssize(batch.keys), "key"));
    }
    consecutive &= indices[i] == indices[0] + i;
  }
  if (indices.empty()) return slice_keys(batch, shape, 0, 0);
  if (consecutive) return slice_keys(batch, shape, indices.front(), indices.back() + 1);

  const bool indexed = batch.inverse_indices.has_value();
  BatchBuilder builder(batch.weights.has_value());
  for (const size_t k : indices) {
    builder.begin_key(batch.keys[k]);
    builder.add_bags(batch, shape.keys[k]);
    for (int64_t sample = 0; indexed && sample < shape.samples; ++sample) {
      builder.add_sample(bag_of_sample(batch, k, sample));
    }
  }
  return std::move(builder).finish(indexed ? std::optional(shape.samples) : std::nullopt);
}

Batch select_key(const Batch& batch, std::string_view key) {
  const size_t k = find_key(batch, key);
  return slice_keys(batch, measure_batch(batch), k, k + 1);
}

std::vector<Batch> split_keys(const Batch& batch, std::span<const size_t> key_counts) {
  const BatchShape shape = measure_batch(batch);
  std::vector<Batch> groups;
  size_t begin = 0;
  for (const size_t count : key_counts) {
    if (count > batch.keys.size() - begin) break;
    groups.push_back(slice_keys(batch, shape, begin, begin + count));
    begin += count;
  }
  if (groups.size() != key_counts.size() || begin != batch.keys.size()) {
    refuse("the groups' sizes must add up to the batch's {}",
           counted(std::ssize(batch.keys), "key"));
  }
  return groups;
}

Batch concat_batches(std::span<const Batch> batches) {
  if (batches.empty()) refuse("there are no batches to concatenate");
  const Batch& first = batches.front();
  std::vector<BatchShape> shapes;
  std::vector<std::vector<size_t>> key_indices;
  int64_t samples = 0;
  bool indexed = false;
  for (size_t b = 0; b < batches.size(); ++b) {
    shapes.push_back(measure_batch(batches[b]));
    require_samples(batches[b], shapes[b]);
    key_indices.push_back(match_keys(first, batches[b], b));
    if (batches[b].weights.has_value() != first.weights.has_value()) {
      refuse("of batches 0 and {}, only one has weights; all or none must", b);
    }
    samples += shapes[b].samples;
    indexed |= batches[b].inverse_indices.has_value();
  }
  BatchBuilder builder(first.weights.has_value());
  for (size_t key = 0; key < first.keys.size(); ++key) {
    builder.begin_key(first.keys[key]);
    for (size_t b = 0; b < batches.size(); ++b) {
      const size_t k = key_indices[b][key];
      for (int64_t sample = 0; indexed && sample < shapes[b].samples; ++sample) {
        builder.add_sample(builder.bags_in_key() + bag_of_sample(batches[b], k, sample));
      }
      builder.add_bags(batches[b], shapes[b].keys[k]);
    }
  }
  return std::move(builder).finish(indexed ? std::optional(samples) : std::nullopt);
}

Batch broadcast_requests(Batch batch, std::span<const std::string> request_keys,
                         std::span<const int64_t> candidate_counts) {
  if (batch.inverse_indices) refuse("the batch has inverse_indices already");
  const int64_t requests = std::ssize(candidate_counts);
  int64_t samples = 0;
  for (int64_t r = 0; r < requests; ++r) {
    if (candidate_counts[r] < 0 || candidate_counts[r] > kMaxBatchSize - samples) {
      refuse("request {} has {} candidates, but a count cannot be negative, nor the sum above {}",
             r, candidate_counts[r], kMaxBatchSize);
    }
    samples += candidate_counts[r];
  }
  std::vector<bool> per_request(batch.keys.size());
  for (const std::string& key : request_keys) per_request[find_key(batch, key)] = true;

  const std::vector<int64_t> stated = std::exchange(batch.stride_per_key, {});
  for (size_t k = 0; k < batch.keys.size(); ++k) {
    batch.stride_per_key.push_back(per_request[k] ? requests : samples);
    if (stated.size() == batch.keys.size() && stated[k] != batch.stride_per_key[k]) {
      refuse("key {} has {}, but needs one for each of {}", in_quotes(batch.keys[k]),
             counted(stated[k], "bag"),
             counted(batch.stride_per_key[k], per_request[k] ? "request" : "candidate"));
    }
  }
  measure_batch(batch);

  const Tensor inverse = Tensor::matrix(ScalarType::kInt64, std::ssize(batch.keys), samples);
  int64_t* next = inverse.view.as<int64_t>();
  for (size_t k = 0; k < batch.keys.size(); ++k) {
    if (per_request[k]) {
      for (int64_t r = 0; r < requests; ++r) next = std::fill_n(next, candidate_counts[r], r);
    } else {
      std::iota(next, next + samples, int64_t{0});
      next += samples;
    }
  }
  batch.inverse_indices = batch.own(inverse);
  return batch;
}

Batch expand_batch(const Batch& batch) {
  const BatchShape shape = measure_batch(batch);
  require_samples(batch, shape);
  const BagLengths lengths(batch);
  BatchBuilder builder(batch.weights.has_value());
  for (size_t k = 0; k < batch.keys.size(); ++k) {
    const KeyRange& range = shape.keys[k];
    std::vector<int64_t> starts = {range.first_id};
    for (int64_t bag = 0; bag < range.bags; ++bag) {
      starts.push_back(starts.back() + lengths[range.first_bag + bag]);
    }
    builder.begin_key(batch.keys[k]);
    for (int64_t sample = 0; sample < shape.samples; ++sample) {
      const int64_t bag = bag_of_sample(batch, k, sample);
      builder.add_bags(batch,
                       {range.first_bag + bag, 1, starts[bag], starts[bag + 1] - starts[bag]});
    }
  }
  return std::move(builder).finish(std::nullopt);
}

}  // namespace shardwright
