// The rules for one shard: which ids it is sent, in what form, and what it sends back. The engine,
// the byte count and the cost model all take them from here.

#pragma once

#include <cstdint>
#include <optional>

#include "shardwright/core/id_space.h"
#include "shardwright/core/model.h"
#include "shardwright/core/plan.h"
#include "shardwright/core/topology.h"

namespace shardwright {

IdSpace id_space_of(const TableConfig& table, bool has_remapping);

// Whether the batch's weights apply to the table. Position weights take their place.
bool takes_batch_weights(const TableConfig& table, ModuleKind module);

// How a shard's response becomes part of the output.
enum class Combine {
  kPlace,    // It is final, and only has to be put in its columns.
  kSum,      // It is one term of every row.
  kScatter,  // It has the rows of those ids of a sequence that the shard owns.
};

// One feature's use of one shard.
struct ShardUse {
  const TableConfig& table;
  size_t feature = 0;
  IdSpace ids;
  bool takes_batch_weights = false;
  int64_t columns = 0;
  bool has_all_rows = true;
};

struct ResponseTypes {
  ScalarType rows = ScalarType::kFloat32;
  ScalarType partial_sums = ScalarType::kFloat32;
};

// `wire_type` replaces fp32, except in partial sums under same_batch.
ResponseTypes response_types(ScalarType output_type, std::optional<ScalarType> wire_type,
                             bool same_batch);

// Between processes, each request to a shard comes with a description of this size.
inline constexpr int64_t kShardLookupBytes = 32;

// A request to a shard has these arrays, each padded to 8 bytes:
//
//   int64 offsets [bags + 1]    unless the table is a sequence table
//   ids                         a bad id travels as -1
//   fp32 weights                if the table takes them from the batch
//
// The response has a row for each bag or, for a sequence, for each id.
//
// Short bags of quantized rows take fewer bytes as they are stored than pooled: 68 and not 256, for
// one INT8 row of dim 64. A caller may ask for those, and pool them itself to the same bits.
struct ShardRouting {
  Combine combine = Combine::kPlace;
  // If so, the shard is sent only the ids of its own rows. Under kScatter, the shard that has row 0
  // is sent the ids that have no row too, and returns zeros for them.
  bool is_bucketized = false;
  Pooling pooling = Pooling::kSum;  // As the shard applies it. The caller divides a sum of parts.
  bool has_weights = false;
  ScalarType id_type = ScalarType::kInt32;
  ScalarType response_type = ScalarType::kFloat32;
  int64_t columns = 0;
  // Padded to 4. It is 0 if only the shard can pool its rows.
  int64_t stored_row_bytes = 0;
  // How many of the table's stored rows take half the bytes of a row of the response.
  double most_stored_rows = 0;

  bool is_sequence() const { return pooling == Pooling::kNone; }

  bool suits_stored_rows(double bags, double ids) const {
    return stored_row_bytes > 0 && ids > 0 &&
           ids <= (is_sequence() ? ids : bags) * most_stored_rows;
  }
  // A sequence of the same ids, whose response is uint8.
  ShardRouting as_stored_rows() const {
    return {.pooling = Pooling::kNone,
            .id_type = id_type,
            .response_type = ScalarType::kUInt8,
            .columns = stored_row_bytes};
  }

  int64_t ids_at(int64_t bags) const { return is_sequence() ? 0 : (bags + 1) * 8; }
  int64_t weights_at(int64_t bags, int64_t ids) const {
    return ids_at(bags) + round_up(ids * element_bytes(id_type), 8);
  }
  int64_t request_bytes(int64_t bags, int64_t ids) const {
    return weights_at(bags, ids) + (has_weights ? round_up(ids * 4, 8) : 0);
  }

  int64_t response_rows(int64_t bags, int64_t ids) const { return is_sequence() ? ids : bags; }
  int64_t response_row_bytes() const { return columns * element_bytes(response_type); }
  int64_t response_bytes(int64_t bags, int64_t ids) const {
    return response_rows(bags, ids) * response_row_bytes();
  }
};

ShardRouting route_shard(const ShardUse& use, ResponseTypes types);

// The rest is for planning, which has a config but no checkpoint or batch.

// The copies of a replicated table. Any other shard counts as one copy that is not on rank 0.
struct Replicas {
  int count = 1;
  bool on_rank_0 = false;
};

// Who uses one copy in each step of serving. A caller that has a copy uses only that one. Any other
// caller splits its batch evenly among the copies.
struct ShardLoad {
  double batches = 0;         // That the copy looks up.
  double remote_callers = 0;  // Other ranks that each get the response to one share of a batch.
};

// Where one process drives several GPUs, the batch may lie on any of them. The replicas share
// the batches, and the traffic is that with a GPU that has no copy, if there is one.
ShardLoad shard_load(const Topology& topology, Replicas replicas, int rank);

// What passes between a shard and one caller for one feature, apart from padding. Ids are taken to
// be spread evenly over the table's rows.
struct ExpectedMessage {
  double request_bytes = 0;
  double response_rows = 0;
  double response_bytes = 0;
};

// A pruned table is taken to have its remapping.
ShardRouting expected_routing(const TableConfig& table, size_t feature, const Block& block,
                              const Topology& topology);

// `ids` are all those of the `bags`, and `row_share` is the shard's share of the table's rows.
ExpectedMessage expected_message(const ShardRouting& routing, Serving serving, double bags,
                                 double ids, double row_share);

}  // namespace shardwright
