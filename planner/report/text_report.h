// Reports for a terminal. Each ends with a line break, and has no colour or control characters.

#pragma once

#include <string>

#include "shardwright/planner/plan_result.h"
#include "shardwright/planner/report/breakdown.h"
#include "shardwright/planner/report/plan_diff.h"

namespace shardwright {

// The contents, the score and the fullest rank.
std::string summarize_plan(const PlanBreakdown& plan);

// The lower bound of a result that has a plan, its gap, and the options that it covers.
std::string describe_certificate(const PlanResult& result);

// The summary, bars for each rank's time and memory, the bottleneck, and the slowest tables.
std::string explain_plan(const PlanBreakdown& plan);

// One sentence: how the score changes, how many tables move, and the bytes to load.
std::string summarize_diff(const PlanBreakdown& after, const PlanDiff& diff);

// That sentence, then the ranks and the tables that change.
std::string explain_diff(const PlanBreakdown& after, const PlanDiff& diff);

}  // namespace shardwright
