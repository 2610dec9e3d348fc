// The wording that the terminal and the page share. Names in it have been through printable(), but
// are not escaped for HTML.

#pragma once

#include <string>

#include "shardwright/planner/report/breakdown.h"

namespace shardwright {

// "21.7 us", "1.25 ms".
std::string format_time(double ms);

// "12%" of `whole`; "0%" if that is 0.
std::string format_share(double part, double whole);

// "table_wise on rank 3", "column_wise 96+32 on ranks 0, 5", "row_wise on ranks 0-7".
std::string describe_placement(const TablePlacement& placed);

// "'movie' (columns 0-63)".
std::string describe_shard(const PlanBreakdown& plan, const ShardBreakdown& shard);

// "26 tables (25.10 GiB) on 8 cuda ranks: 23 table_wise, 3 column_wise".
std::string describe_contents(const PlanBreakdown& plan);

// "21.7 us for a batch of 512 (the slowest rank; cost model inference, local serving)".
std::string describe_score(const PlanBreakdown& plan);

// A sentence on the time of a call. Empty if the cost model predicts none.
std::string describe_prediction(const PlanBreakdown& plan);

// Sentences: what sets the score, and why.
std::string describe_bottleneck(const PlanBreakdown& plan);

// These two are empty if no shard spills.
std::string describe_cache(const TableBreakdown& table);
std::string describe_spill(const PlanBreakdown& plan);

// A sentence on the fullest rank, which says so if memory is unlimited.
std::string describe_memory(const PlanBreakdown& plan);

}  // namespace shardwright
