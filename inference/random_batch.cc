#include "shardwright/inference/random_batch.h"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <unordered_map>

#include "shardwright/core/error.h"
#include "shardwright/core/random.h"

namespace shardwright {
namespace {

// What all the tables that read a feature allow.
struct FeatureLimits {
  std::string_view name;
  double pooling_factor = 0;
  int64_t bags = 0;
  int64_t id_count = kUnlimited;
  int64_t longest_bag = kUnlimited;
};

std::vector<FeatureLimits> list_features(const Model& model) {
  std::vector<FeatureLimits> features;
  std::unordered_map<std::string_view, size_t> indices;
  for (const TableRef ref : list_tables(model)) {
    const TableConfig& table = *ref.config;
    for (size_t f = 0; f < table.feature_names.size(); ++f) {
      const auto [entry, is_new] = indices.try_emplace(table.feature_names[f], features.size());
      if (is_new) features.push_back({entry->first});
      FeatureLimits& limits = features[entry->second];
      limits.pooling_factor = std::max(limits.pooling_factor, table.pooling_factors[f]);
      limits.bags = std::max(limits.bags,
                             std::min(table.bags_per_batch(f, model.batch_size), model.batch_size));
      limits.id_count = std::min(limits.id_count, table.rows());
      if (table.id_map && table.id_map->kind == IdMapKind::kHashed &&
          table.id_map->input_hash_size > 0) {
        limits.id_count = std::min(limits.id_count, table.id_map->input_hash_size);
      }
      if (const int64_t positions = table.position_weight_count(f); positions > 0) {
        limits.longest_bag = std::min(limits.longest_bag, positions);
      }
    }
  }
  return features;
}

// Inverts the continuous law's distribution function to get a rank in popularity.
class ZipfIds {
 public:
  explicit ZipfIds(int64_t count)
      : count_(count), tail_(std::pow(static_cast<double>(count) + 1, kOneMinusExponent)) {}

  int64_t draw(Random& random) const {
    const double rank = std::pow(1 - random.unit() * (1 - tail_), 1 / kOneMinusExponent);
    // A prime above any table's size, so that different ranks get different rows.
    constexpr __uint128_t kScatter = 11'400'714'819'323'198'549U;
    return static_cast<int64_t>(static_cast<uint64_t>(rank) * kScatter % count_);
  }

 private:
  static constexpr double kOneMinusExponent = 1 - kRandomZipfExponent;

  uint64_t count_;
  double tail_;
};

std::vector<int64_t> draw_lengths(const std::vector<FeatureLimits>& features, bool vary,
                                  Random& random) {
  double expected_entries = 0;
  for (const FeatureLimits& feature : features) {
    expected_entries += static_cast<double>(feature.bags) * (1 + feature.pooling_factor);
  }
  if (expected_entries > 1e7 &&
      expected_entries * 16 > static_cast<double>(host_device().available_bytes())) {
    fail(ErrorKind::kUnavailable,
         "a batch of {:.3g} ids and bags is more than this machine can hold", expected_entries);
  }
  std::vector<int64_t> lengths;
  for (const FeatureLimits& feature : features) {
    for (int64_t bag = 0; bag < feature.bags; ++bag) {
      const double mean = feature.pooling_factor * (vary ? 2 * random.unit() : 1);
      lengths.push_back(std::min(static_cast<int64_t>(mean + random.unit()), feature.longest_bag));
    }
  }
  return lengths;
}

void share_bags(const std::vector<FeatureLimits>& features, int64_t samples, Batch& batch) {
  const Tensor inverse = Tensor::matrix(ScalarType::kInt64, std::ssize(features), samples);
  int64_t* next = inverse.view.as<int64_t>();
  for (const FeatureLimits& feature : features) {
    batch.stride_per_key.push_back(feature.bags);
    for (int64_t sample = 0; sample < samples; ++sample) *next++ = sample * feature.bags / samples;
  }
  batch.inverse_indices = batch.own(inverse);
}

}  // namespace

Batch make_random_batch(const Model& model, const RandomBatchOptions& options) {
  const std::vector<FeatureLimits> features = list_features(model);
  Random random(options.seed);
  std::vector<int64_t> lengths = draw_lengths(features, options.vary_lengths, random);
  int64_t total = 0;
  for (const int64_t length : lengths) total += length;

  Batch batch;
  std::vector<int64_t> values;
  values.reserve(total);
  auto length = lengths.begin();
  for (const FeatureLimits& feature : features) {
    batch.keys.emplace_back(feature.name);
    const ZipfIds ids(feature.id_count);
    for (const auto end = length + feature.bags; length != end; ++length) {
      for (int64_t i = 0; i < *length; ++i) values.push_back(ids.draw(random));
    }
  }
  batch.values = batch.own(std::move(values));
  batch.lengths = batch.own(std::move(lengths));
  if (std::ranges::any_of(list_tables(model), [](TableRef t) { return t.config->is_weighted; })) {
    std::vector<float> weights(total);
    for (float& weight : weights) weight = static_cast<float>(4 * random.unit() - 1);
    batch.weights = batch.own(std::move(weights));
  }
  if (std::ranges::any_of(features,
                          [&](auto& feature) { return feature.bags != model.batch_size; })) {
    share_bags(features, model.batch_size, batch);
  }
  return batch;
}

}  // namespace shardwright
