// parse_batch(): the JSON form of a batch.

#include <cmath>
#include <limits>

#include "shardwright/core/text.h"
#include "shardwright/formats/batch_file.h"

namespace shardwright {
namespace {

class BatchBuilder {
 public:
  void add_key(const JsonValue& json) {
    const bool is_long_form = json.is_object();
    if (is_long_form) json.check_keys({"values", "weights", "inverse_indices"});
    const int64_t bags = add_bags(is_long_form ? json.at("values") : json);
    if (const auto weights = is_long_form ? json.find("weights") : std::nullopt) {
      add_weights(*weights, bags);
    }
    weights_.resize(values_.size(), 1);
    const int64_t samples =
        add_samples(is_long_form ? json.find("inverse_indices") : std::nullopt, bags);
    if (!batch_.keys.empty() && samples != samples_) {
      json.reject("it has {}, but {} has {}; write [] for a sample with no ids",
                  counted(samples, "sample"), in_quotes(batch_.keys.front()), samples_);
    }
    samples_ = samples;
    batch_.keys.emplace_back(json.key());
    batch_.stride_per_key.push_back(bags);
  }

  Batch finish() && {
    batch_.values = batch_.own(std::move(values_));
    batch_.lengths = batch_.own(std::move(lengths_));
    if (is_weighted_) batch_.weights = batch_.own(std::move(weights_));
    if (is_variable_) {
      batch_.inverse_indices =
          TensorView::matrix(batch_.own(std::move(inverse_indices_)).data, ScalarType::kInt64,
                             std::ssize(batch_.keys), samples_);
    } else {
      batch_.stride_per_key.clear();
    }
    return std::move(batch_);
  }

 private:
  int64_t add_bags(const JsonValue& json) {
    if (!json.is_array()) json.reject_as_not("a list of bags, such as [[1, 5], []]");
    const std::vector<JsonValue> bags = json.elements();
    for (const JsonValue& bag : bags) {
      if (!bag.is_array()) bag.reject_as_not("one sample's ids as a list, such as [3] or []");
      const std::vector<JsonValue> ids = bag.elements();
      for (const JsonValue& id : ids) values_.push_back(id.as_int64());
      lengths_.push_back(std::ssize(ids));
    }
    return std::ssize(bags);
  }

  // For the last `bags` bags.
  void add_weights(const JsonValue& json, int64_t bags) {
    is_weighted_ = true;
    const std::vector<JsonValue> lists = json.elements();
    if (std::ssize(lists) != bags) {
      json.reject("it has {}, but values has {}", counted(std::ssize(lists), "bag"), bags);
    }
    auto length = lengths_.end() - bags;
    for (const JsonValue& list : lists) {
      const std::vector<JsonValue> weights = list.elements();
      if (std::ssize(weights) != *length) {
        list.reject("it has {}, but its bag has {}", counted(std::ssize(weights), "weight"),
                    counted(*length, "id"));
      }
      ++length;
      for (const JsonValue& weight : weights) {
        if (std::fabs(weight.as_double()) > std::numeric_limits<float>::max()) {
          weight.reject_as_not("a weight that fits in fp32");
        }
        weights_.push_back(static_cast<float>(weight.as_double()));
      }
    }
  }

  int64_t add_samples(const std::optional<JsonValue>& indices, int64_t bags) {
    if (!indices) {
      for (int64_t bag = 0; bag < bags; ++bag) inverse_indices_.push_back(bag);
      return bags;
    }
    is_variable_ = true;
    const std::vector<JsonValue> samples = indices->elements();
    for (const JsonValue& sample : samples) inverse_indices_.push_back(sample.as_int64());
    return std::ssize(samples);
  }

  Batch batch_;
  std::vector<int64_t> values_;
  std::vector<int64_t> lengths_;
  std::vector<float> weights_;
  std::vector<int64_t> inverse_indices_;
  int64_t samples_ = 0;
  bool is_weighted_ = false;
  bool is_variable_ = false;
};

}  // namespace

Batch parse_batch(const JsonValue& json) {
  // A feature may be called "version" too, but its value is not a number.
  const std::optional<JsonValue> version = json.find("version");
  const bool has_version = version && version->is_number();
  if (has_version) json.check_version();
  BatchBuilder builder;
  for (const JsonValue& key : json.named_members()) {
    if (!has_version || key.key() != "version") builder.add_key(key);
  }
  return std::move(builder).finish();
}

}  // namespace shardwright
