// Runs every file of configs/cases/, whose README gives their format.

#include <algorithm>
#include <filesystem>

#include <gtest/gtest.h>

#include "shardwright/formats/config_json.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/formats/topology_json.h"
#include "shardwright/inference/choose_types.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/inference/shard.h"
#include "shardwright/tests/inference/output_bytes.h"
#include "shardwright/tests/support/batch_steps.h"
#include "shardwright/tests/support/expect_unsharded.h"
#include "shardwright/tests/support/mentions.h"

namespace shardwright {
namespace {

const std::filesystem::path kFolder = "configs/cases";

std::vector<std::string> case_names() {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(kFolder)) {
    if (entry.path().extension() == ".json") names.push_back(entry.path().stem());
  }
  std::ranges::sort(names);
  return names;
}

OutputSpec parse_outputs(const std::optional<JsonValue>& json) {
  OutputSpec spec;
  if (!json) return spec;
  json->check_keys({"expand", "groups"});
  if (const auto expand = json->find("expand")) spec.expand = expand->as_bool();
  if (const auto groups = json->find("groups")) {
    for (const JsonValue& group : groups->named_members()) {
      spec.groups.push_back({std::string(group.key()), group.as_strings()});
    }
  }
  return spec;
}

// Returns the number of skipped ids.
int64_t run_case(const JsonValue& json) {
  const Config config = parse_config(json.at("model"));
  const RandomWeights weights(config.model, 1);
  Model model = config.model;
  if (const auto error = json.find("max_error")) {
    model = choose_data_types(model, weights, error->as_double(), *backwards_executor(1));
  }
  ShardOptions options{parse_topology(json.at("topology"), config.topology)};
  if (const auto plan = json.find("plan")) options.sharding_plan = parse_plan(*plan);
  if (const auto policy = json.find("bad_ids")) options.runtime.bad_ids = policy->as_enum<BadIds>();
  const auto given = json.find("batch");
  const Batch batch = given ? build_case_batch(*given) : make_random_batch(model, {2, true});
  const OutputSpec spec = parse_outputs(json.find("outputs"));

  int64_t skipped_ids = 0;
  for (const int threads : {1, 3}) {
    options.runtime.threads = threads;
    const ShardedModel sharded = shard_quant_model(model, weights, options).model.select(spec);
    const Outputs outputs = sharded.forward(batch);
    expect_same_in_buffers(sharded, batch, /*column_major=*/false);
    expect_unsharded(model, weights, batch, outputs);
    EXPECT_EQ(outputs.layout->dtype, options.topology.output_dtype);
    if (spec.groups.empty()) {
      EXPECT_TRUE(std::ranges::equal(outputs.named(), list_outputs(model), {},
                                     &NamedOutput::full_name, &ModelOutput::full_name));
    }
    skipped_ids = outputs.skipped_ids;
  }
  return skipped_ids;
}

class Case : public testing::TestWithParam<std::string> {};

TEST_P(Case, HasItsOutcome) {
  const JsonValue json = read_json_file(kFolder / (GetParam() + ".json"));
  json.check_keys(
      {"model", "topology", "plan", "batch", "bad_ids", "max_error", "outputs", "expect"});
  const JsonValue expect = json.at("expect");
  expect.check_keys({"outcome", "mentions", "skipped_ids"});
  const size_t outcome =
      expect.at("outcome").as_one_of(std::array{"equal_to_unsharded", "invalid_input", "no_plan"});
  if (outcome == 0) {
    const auto skipped = expect.find("skipped_ids");
    EXPECT_EQ(run_case(json), skipped ? skipped->as_int64() : 0);
    return;
  }
  const std::vector<std::string> mentions = expect.at("mentions").as_strings();
  try {
    run_case(json);
    ADD_FAILURE() << "there was no error";
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), outcome == 1 ? ErrorKind::kInvalidInput : ErrorKind::kNoPlan);
    for (const std::string& fragment : mentions) EXPECT_MENTIONS(error.what(), fragment);
  }
}

INSTANTIATE_TEST_SUITE_P(Configs, Case, testing::ValuesIn(case_names()),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace shardwright
