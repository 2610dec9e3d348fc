// A model whose traffic can be counted by hand: four INT8 tables of 90 rows and 8 columns, each
// with a feature of its name, and each sharded in another way.

#pragma once

#include <string>
#include <vector>

#include "shardwright/core/batch_ops.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/inference/shard.h"
#include "shardwright/inference/verify.h"
#include "shardwright/tests/support/expect_unsharded.h"
#include "shardwright/tests/support/test_group.h"

namespace shardwright {

struct SmallModel {
  using Bags = std::vector<std::vector<int64_t>>;

  Model model = complete_model(
      {{{.tables = {{"whole", 90, 8}, {"columns", 90, 8}, {"rows", 90, 8}, {"copies", 90, 8}}}}});
  RandomWeights weights{model, 7};
  ShardOptions options;

  // For three ranks.
  explicit SmallModel(const TestRank& me, Serving serving = Serving::kPerRank) {
    options.topology.serving = serving;
    options.sharding_plan = {{{"ebc", "whole", ShardingType::kTableWise, {1}},
                              {"ebc", "columns", ShardingType::kColumnWise, {2, 0, 2, 1}},
                              {"ebc", "rows", ShardingType::kRowWise, {0, 1, 2}},
                              {"ebc", "copies", ShardingType::kReplicated}}};
    options.runtime = {.threads = 1, .group = {me.communicator}};
  }

  ShardedModel load() const { return shard_quant_model(model, weights, options).model; }

  // The same bags for every feature.
  static Batch batch(const Bags& bags) {
    return make_batch({{"whole", bags}, {"columns", bags}, {"rows", bags}, {"copies", bags}});
  }

  void expect_right(const ShardedModel& sharded, const Batch& asked) const {
    expect_unsharded(model, weights, asked, sharded.forward(asked),
                     reordered_tables(model, *options.sharding_plan));
  }
};

}  // namespace shardwright
