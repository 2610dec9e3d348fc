// A plan as one self-contained web page.

#pragma once

#include <string>

#include "shardwright/planner/report/breakdown.h"
#include "shardwright/planner/report/plan_diff.h"

namespace shardwright {

// Names are escaped, never reach the script as code, and the page may load nothing from elsewhere.
// With `diff`, which may be null, it also shows where each table that moved was before.
std::string render_html(const PlanBreakdown& plan, const PlanDiff* diff = nullptr);

}  // namespace shardwright
