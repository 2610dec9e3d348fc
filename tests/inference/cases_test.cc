// Runs every file of configs/cases/ with all ranks in this process.

#include <algorithm>

#include <gtest/gtest.h>

#include "shardwright/tests/inference/output_bytes.h"
#include "shardwright/tests/support/config_case.h"
#include "shardwright/tests/support/expect_unsharded.h"

namespace shardwright {
namespace {

// Returns the number of skipped ids.
int64_t run_case(ConfigCase& one) {
  int64_t skipped_ids = 0;
  for (const int threads : {1, 3}) {
    one.options.runtime.threads = threads;
    const ShardedModel sharded =
        shard_quant_model(one.model, *one.weights, one.options).model.select(one.spec);
    const Outputs outputs = sharded.forward(one.batch);
    expect_same_in_buffers(sharded, one.batch, /*column_major=*/false);
    expect_unsharded(one.model, *one.weights, one.batch, outputs);
    EXPECT_EQ(outputs.layout->dtype, one.options.topology.output_dtype);
    if (one.spec.groups.empty()) {
      EXPECT_TRUE(std::ranges::equal(outputs.named(), list_outputs(one.model), {},
                                     &NamedOutput::full_name, &ModelOutput::full_name));
    }
    skipped_ids = outputs.skipped_ids;
  }
  return skipped_ids;
}

class Case : public testing::TestWithParam<std::string> {};

TEST_P(Case, HasItsOutcome) { expect_outcome_of_case(GetParam(), run_case); }

INSTANTIATE_TEST_SUITE_P(Configs, Case, testing::ValuesIn(case_names()),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace shardwright
