#include "shardwright/tests/support/config_case.h"

#include <algorithm>
#include <filesystem>

#include <gtest/gtest.h>

#include "shardwright/formats/config_json.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/formats/topology_json.h"
#include "shardwright/inference/choose_types.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/tests/support/batch_steps.h"
#include "shardwright/tests/support/expect_unsharded.h"
#include "shardwright/tests/support/mentions.h"

namespace shardwright {
namespace {

const std::filesystem::path kFolder = "configs/cases";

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

ConfigCase parse_case(const JsonValue& json) {
  const Config config = parse_config(json.at("model"));
  ConfigCase one{config.model, std::make_shared<RandomWeights>(config.model, 1)};
  if (const auto error = json.find("max_error")) {
    one.model =
        choose_data_types(one.model, *one.weights, error->as_double(), *backwards_executor(1));
  }
  one.options.topology = parse_topology(json.at("topology"), config.topology);
  if (const auto plan = json.find("plan")) one.options.sharding_plan = parse_plan(*plan);
  if (const auto policy = json.find("bad_ids"))
    one.options.runtime.bad_ids = policy->as_enum<BadIds>();
  const auto given = json.find("batch");
  one.batch = given ? build_case_batch(*given) : make_random_batch(one.model, {2, true});
  one.spec = parse_outputs(json.find("outputs"));
  return one;
}

JsonValue read_case(const std::string& name) { return read_json_file(kFolder / (name + ".json")); }

}  // namespace

std::vector<std::string> case_names() {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(kFolder)) {
    if (entry.path().extension() == ".json") names.push_back(entry.path().stem());
  }
  std::ranges::sort(names);
  return names;
}

int world_size_of_case(const std::string& name) {
  try {
    const ShardOptions options = parse_case(read_case(name)).options;
    return topology_for_plan(options.topology, options.sharding_plan.value_or(ShardingPlan{}))
        .world_size;
  } catch (const Error&) {
    return 0;
  }
}

void expect_outcome_of_case(const std::string& name,
                            const std::function<int64_t(ConfigCase&)>& run) {
  const JsonValue json = read_case(name);
  const auto run_case = [&] {
    ConfigCase one = parse_case(json);
    return run(one);
  };
  json.check_keys(
      {"model", "topology", "plan", "batch", "bad_ids", "max_error", "outputs", "expect"});
  const JsonValue expect = json.at("expect");
  expect.check_keys({"outcome", "mentions", "skipped_ids"});
  const size_t outcome =
      expect.at("outcome").as_one_of(std::array{"equal_to_unsharded", "invalid_input", "no_plan"});
  if (outcome == 0) {
    const auto skipped = expect.find("skipped_ids");
    EXPECT_EQ(run_case(), skipped ? skipped->as_int64() : 0);
    return;
  }
  const std::vector<std::string> mentions = expect.at("mentions").as_strings();
  try {
    run_case();
    ADD_FAILURE() << "there was no error";
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), outcome == 1 ? ErrorKind::kInvalidInput : ErrorKind::kNoPlan);
    for (const std::string& fragment : mentions) EXPECT_MENTIONS(error.what(), fragment);
  }
}

}  // namespace shardwright
