// The half of a schedule that involves other ranks, worked out once: which ranks are asked for each
// output, which ids they are sent, and where their answers go.
//
// Take a feature that feeds table A, in two column shards on rank 1, and table B, row-wise on ranks
// 0 and 2. Rank 0 has three asks. A's two have one leg each, and share one stream, which takes the
// feature's ids to rank 1 once. B's has two legs, each with a stream of the ids that its rank owns.

#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shardwright/sharding/lookup/lookup_plan.h"

namespace shardwright {

enum class Weighting : int32_t {
  kNone,
  kBatch,       // The batch's weights.
  kByPosition,  // The table's position weights, on whole bags.
  kPositions,   // The same, on bags that routing has thinned: each id's position travels with it.
};

// One feature's ids on their way to one rank.
struct Stream {
  int rank = 0;
  size_t feature = 0;      // In Schedule::features.
  bool is_routed = false;  // It has only the ids whose rows the rank holds.
  bool has_weights = false;
};

// One rank's part of an ask.
struct Leg {
  int rank = 0;
  size_t stream = 0;
};

struct Destination {
  size_t matrix = 0;
  int64_t offset_bytes = 0;  // Within a row.
};

// A stripe's columns of one output.
struct Ask {
  size_t table = 0;
  size_t stripe_index = 0;   // In the table.
  size_t table_feature = 0;  // Likewise.
  const ColumnBlock* stripe = nullptr;
  size_t feature = 0;  // In Schedule::features.
  Pooling pooling = Pooling::kSum;
  Weighting weighting = Weighting::kNone;

  bool is_routed = false;
  bool is_partial = false;  // The legs' answers are added up.
  ScalarType answer_type = ScalarType::kFloat32;
  int64_t answer_row_bytes = 0;

  size_t first_leg = 0;  // In Routes::legs, by ascending rank.
  size_t legs = 0;
  std::vector<int32_t> segment_legs;  // Which of them holds each of the stripe's segments.
  std::vector<Destination> destinations;

  bool is_sequence() const { return pooling == Pooling::kNone; }
};

struct RouteOptions {
  int rank = 0;
  int world_size = 1;
  // All ranks hold the batch. Then every rank has the same asks, its own shards included, and
  // nothing is routed.
  bool same_batch = false;
  std::optional<ScalarType> wire_dtype;
};

// Never changes once built. The schedule must outlive it.
struct Routes {
  const Schedule* schedule = nullptr;
  RouteOptions options;
  std::vector<Ask> asks;  // Partial ones last.
  std::vector<Leg> legs;
  std::vector<Stream> streams;
};

// Takes out of `schedule.lookups` those that other ranks need too, and asks for them instead.
Routes make_routes(Schedule& schedule, const RouteOptions& options);

}  // namespace shardwright
