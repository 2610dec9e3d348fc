#include "shardwright/tests/support/batch_steps.h"

#include <gtest/gtest.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/core/batch_shape.h"
#include "shardwright/formats/batch_file.h"

namespace shardwright {
namespace {

std::vector<int64_t> parse_numbers(const JsonValue& json) {
  return json.as_list([](const JsonValue& number) { return number.as_int64(); });
}

std::vector<size_t> parse_indices(const JsonValue& json) {
  return json.as_list([](const JsonValue& index) -> size_t { return index.as_int64(0); });
}

Batch parse_bags(const JsonValue& json) {
  std::vector<KeyBags> keys;
  for (const JsonValue& key : json.named_members()) {
    keys.push_back({std::string(key.key()), key.as_list(parse_numbers)});
  }
  return make_batch(keys);
}

void expect_samples(const Batch& batch, const JsonValue& expected) {
  std::vector<std::string> keys;
  for (const JsonValue& key : expected.named_members()) {
    keys.emplace_back(key.key());
    EXPECT_EQ(bags_of(batch, key.key()), key.as_list(parse_numbers)) << key.location();
  }
  EXPECT_EQ(batch.keys, keys) << expected.location();
}

Batch apply_step(Batch batch, const JsonValue& step) {
  step.check_keys({"bags", "concat", "broadcast", "permute", "split", "select", "equals"});
  if (const auto bags = step.find("bags")) batch = parse_bags(*bags);
  if (const auto parts = step.find("concat")) {
    batch = concat_batches(parts->as_list(build_case_batch));
  }
  if (const auto requests = step.find("broadcast")) {
    batch = broadcast_requests(batch, requests->at("keys").as_strings(),
                               parse_numbers(requests->at("candidates")));
  }
  if (const auto order = step.find("permute")) batch = permute_keys(batch, parse_indices(*order));
  if (const auto split = step.find("split")) {
    batch = split_keys(batch, parse_indices(split->at("counts"))).at(split->at("keep").as_int(0));
  }
  if (const auto key = step.find("select")) batch = select_key(batch, key->as_string());
  if (const auto expected = step.find("equals")) expect_samples(batch, *expected);
  return batch;
}

}  // namespace

Bags bags_of(const Batch& batch, std::string_view key) {
  const Batch single = expand_batch(select_key(batch, key));
  const BagLengths lengths(single);
  Bags bags(measure_batch(single).samples);
  int64_t next = 0;
  for (int64_t b = 0; b < std::ssize(bags); ++b) {
    for (int64_t i = 0; i < lengths[b]; ++i) bags[b].push_back(index_at(single.values, next++));
  }
  return bags;
}

Batch build_case_batch(const JsonValue& json) {
  if (!json.is_array()) return parse_batch(json);
  Batch batch;
  for (const JsonValue& step : json.elements()) batch = apply_step(std::move(batch), step);
  return batch;
}

}  // namespace shardwright
