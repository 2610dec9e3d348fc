#include "shardwright/cli/plan_review.h"

#include <fmt/ranges.h>

#include "shardwright/cli/console.h"

namespace shardwright::cli {

void refuse_plan(const std::string& path, const PlanReview& review) {
  refuse("{} is invalid, with {}:\n  {}", printable(path),
         counted(std::ssize(review.violations), "violation"), fmt::join(review.violations, "\n  "));
}

void print_warnings(std::span<const std::string> warnings) {
  for (const std::string& warning : warnings) note("warning: {}\n", warning);
}

void write_estimate(const PlanEstimate& estimate, const Topology& topology, JsonWriter& json) {
  json.field("score_ms", estimate.score_ms);
  if (estimate.predicted_ms > 0) json.field("predicted_ms", estimate.predicted_ms);
  json.key("ranks").begin_array();
  for (int rank = 0; rank < topology.world_size; ++rank) {
    const int64_t capacity = topology.capacity_bytes(rank);
    json.begin_object(JsonLayout::kOneLine).field("time_ms", estimate.ranks[rank].time_ms);
    json.field("bytes", estimate.ranks[rank].bytes);
    json.field("capacity_bytes", capacity == kUnlimited ? std::nullopt : std::optional(capacity))
        .end();
  }
  json.end();
}

}  // namespace shardwright::cli
