// The files of configs/cases/, whose README gives their format.

#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardwright/inference/random_weights.h"
#include "shardwright/inference/shard.h"

namespace shardwright {

struct ConfigCase {
  Model model;
  std::shared_ptr<RandomWeights> weights;
  ShardOptions options;
  Batch batch;
  OutputSpec spec;
};

std::vector<std::string> case_names();

// 0 if the case is refused before it comes to that.
int world_size_of_case(const std::string& name);

// Expects that `run` throws the case's error, or returns its number of skipped ids.
void expect_outcome_of_case(const std::string& name,
                            const std::function<int64_t(ConfigCase&)>& run);

}  // namespace shardwright
