// What `plan`, `check` and `explain` have in common.

#pragma once

#include <span>
#include <string>

#include "shardwright/cli/shared_flags.h"
#include "shardwright/formats/json_writer.h"
#include "shardwright/planner/review.h"

namespace shardwright::cli {

// Every violation, a line each, under the name of the plan's file.
[[noreturn]] void refuse_plan(const std::string& path, const PlanReview& review);

void print_warnings(std::span<const std::string> warnings);

// `score_ms`, `predicted_ms` and `ranks`, into an object that is open. An unlimited capacity is
// null.
void write_estimate(const PlanEstimate& estimate, const Topology& topology, JsonWriter& json);

}  // namespace shardwright::cli
