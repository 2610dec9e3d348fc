// What the work of a lookup costs on a rank: the constants of the planner's `inference` cost model.

#pragma once

#include <array>
#include <optional>
#include <string_view>

namespace shardwright {

// A constant that is unstated takes the default of the topology's device (docs/planner.md). On a
// CPU the times are those of one thread. A GB is 10^9 bytes.
struct CostConstants {
  std::optional<double> shard_ns;        // Per shard and feature, whatever the batch.
  std::optional<double> id_ns;           // Per id that a shard looks up.
  std::optional<double> cache_line_ns;   // Per 64-byte line of a row that is read.
  std::optional<double> value_ns;        // Per column of a row that is decoded and added.
  std::optional<double> route_ns;        // Per id that is routed to one of several row shards.
  std::optional<double> write_gb_per_s;  // Writing outputs.

  // Between ranks: what one rank can send, and the least time that an exchange of messages takes.
  std::optional<double> intra_host_gb_per_s;
  std::optional<double> inter_host_gb_per_s;
  std::optional<double> intra_host_message_us;
  std::optional<double> inter_host_message_us;

  bool operator==(const CostConstants&) const = default;
};

struct CostField {
  std::string_view name;  // Its key in a topology's "costs".
  std::optional<double> CostConstants::* member;
};

inline constexpr std::array<CostField, 10> kCostFields = {{
    {"shard_ns", &CostConstants::shard_ns},
    {"id_ns", &CostConstants::id_ns},
    {"cache_line_ns", &CostConstants::cache_line_ns},
    {"value_ns", &CostConstants::value_ns},
    {"route_ns", &CostConstants::route_ns},
    {"write_gb_per_s", &CostConstants::write_gb_per_s},
    {"intra_host_gb_per_s", &CostConstants::intra_host_gb_per_s},
    {"inter_host_gb_per_s", &CostConstants::inter_host_gb_per_s},
    {"intra_host_message_us", &CostConstants::intra_host_message_us},
    {"inter_host_message_us", &CostConstants::inter_host_message_us},
}};

}  // namespace shardwright
