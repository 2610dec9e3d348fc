// A version's tables in /metrics.

#pragma once

#include <string>

#include "shardwright/server/runtime/metrics.h"
#include "shardwright/sharding/types/stats.h"

namespace shardwright::server {

// `stats` has the tables of which this process holds shards.
void report_tables(const ServingStats& stats, const std::string& version, Scrape& scrape);

}  // namespace shardwright::server
