// Reports for a terminal. Each ends with a line break, and has no colour or control characters.

#pragma once

#include <string>

#include "shardwright/planner/plan_result.h"
#include "shardwright/planner/report/breakdown.h"
#include "shardwright/planner/report/plan_diff.h"

namespace shardwright {

// The label, then the text wrapped beside it. Nothing for no text.
std::string paragraph(std::string_view label, std::string_view text);

// The contents, the score, the prediction and the fullest rank.
std::string summarize_plan(const PlanBreakdown& plan);

// The lower bound of a result that has a plan, its gap, and the options that it covers.
std::string describe_certificate(const PlanResult& result);

// For a result that has a plan: the bytes moved, or else any score that the tolerance gave up.
std::string describe_trade_off(const PlanResult& result);

// For what count_ranks_worth_using() gives.
std::string describe_ranks_worth_using(std::optional<int> ranks, int world_size);

// The summary, bars for each rank's time and memory, the bottleneck, and the slowest tables.
std::string explain_plan(const PlanBreakdown& plan);

// One sentence: how the score changes, how many tables move, and the bytes to load.
std::string summarize_diff(const PlanBreakdown& after, const PlanDiff& diff);

// That sentence, then the ranks and the tables that change.
std::string explain_diff(const PlanBreakdown& after, const PlanDiff& diff);

}  // namespace shardwright
