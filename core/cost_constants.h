// What the work of a lookup costs on a rank: the constants of the planner's `inference` cost model.

#pragma once

#include <array>
#include <optional>
#include <string_view>

namespace shardwright {

// A constant that is unstated takes the default of the topology's device (docs/planner.md). On a
// CPU the times are those of one thread. A GB is 10^9 bytes, and an MB 10^6.
struct CostConstants {
  std::optional<double> shard_ns;         // Per shard and feature, whatever the batch.
  std::optional<double> bag_ns;           // Per bag that a shard looks up.
  std::optional<double> id_ns;            // Per id that a shard looks up.
  std::optional<double> cache_line_ns;    // Per 64-byte line of a row that is read.
  std::optional<double> value_ns;         // Per column of a row that is decoded and added.
  std::optional<double> packed_value_ns;  // More for such a column, if it is INT4 or INT2.
  std::optional<double> route_ns;         // Per id that is routed to one of several row shards.
  std::optional<double> remote_route_ns;  // More for such an id, if it is routed into a message.
  std::optional<double> write_gb_per_s;   // Writing outputs.

  // What a row costs beyond the above when it is not in the cache, and what decides how often.
  std::optional<double> miss_ns;        // Per row.
  std::optional<double> miss_line_ns;   // Per 64-byte line of it.
  std::optional<double> cache_mb;       // What a host's lookups can keep in its cache.
  std::optional<double> zipf_exponent;  // Of the popularity of a table's ids. 0: all are alike.

  // Between ranks: what one rank can send, and the least time that an exchange of messages takes.
  std::optional<double> intra_host_gb_per_s;
  std::optional<double> inter_host_gb_per_s;
  std::optional<double> intra_host_message_us;
  std::optional<double> inter_host_message_us;

  // For a row that spills, and is not in its row cache.
  std::optional<double> disk_read_us;        // What it adds to a batch that reads many at once.
  std::optional<double> host_read_gb_per_s;  // At which a GPU reads pinned host memory.

  // Per call. It counts in a prediction, but not in a score, since no plan changes it.
  std::optional<double> call_ns;

  // The CPU time of `serve`, for `capacity` and the `fleet` cost model.
  std::optional<double> request_us;       // Per request, apart from its lookups and dense layers.
  std::optional<double> shard_call_us;    // Per call to a shard server, on each side.
  std::optional<double> server_gb_per_s;  // Receiving or sending tensors.

  // For each shard and feature, and each caller in another process, at both ends.
  std::optional<double> remote_shard_ns;

  bool operator==(const CostConstants&) const = default;
};

struct CostField {
  std::string_view name;  // Its key in a topology's "costs".
  std::optional<double> CostConstants::* member;
};

inline constexpr std::array<CostField, 24> kCostFields = {{
    {"shard_ns", &CostConstants::shard_ns},
    {"bag_ns", &CostConstants::bag_ns},
    {"id_ns", &CostConstants::id_ns},
    {"cache_line_ns", &CostConstants::cache_line_ns},
    {"value_ns", &CostConstants::value_ns},
    {"packed_value_ns", &CostConstants::packed_value_ns},
    {"route_ns", &CostConstants::route_ns},
    {"remote_route_ns", &CostConstants::remote_route_ns},
    {"write_gb_per_s", &CostConstants::write_gb_per_s},
    {"miss_ns", &CostConstants::miss_ns},
    {"miss_line_ns", &CostConstants::miss_line_ns},
    {"cache_mb", &CostConstants::cache_mb},
    {"zipf_exponent", &CostConstants::zipf_exponent},
    {"intra_host_gb_per_s", &CostConstants::intra_host_gb_per_s},
    {"inter_host_gb_per_s", &CostConstants::inter_host_gb_per_s},
    {"intra_host_message_us", &CostConstants::intra_host_message_us},
    {"inter_host_message_us", &CostConstants::inter_host_message_us},
    {"disk_read_us", &CostConstants::disk_read_us},
    {"host_read_gb_per_s", &CostConstants::host_read_gb_per_s},
    {"call_ns", &CostConstants::call_ns},
    {"request_us", &CostConstants::request_us},
    {"shard_call_us", &CostConstants::shard_call_us},
    {"server_gb_per_s", &CostConstants::server_gb_per_s},
    {"remote_shard_ns", &CostConstants::remote_shard_ns},
}};

}  // namespace shardwright
