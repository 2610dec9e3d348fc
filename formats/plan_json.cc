#include "shardwright/formats/plan_json.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <ranges>
#include <unordered_map>

#include "shardwright/core/limits.h"
#include "shardwright/core/text.h"
#include "shardwright/formats/json_writer.h"
#include "shardwright/formats/topology_json.h"

namespace shardwright {
namespace {

// A shard takes about 100 bytes, so this many are a twentieth of the largest file that is read.
constexpr int64_t kMostShardsListed = int64_t{1} << 17;

std::array<int64_t, 2> parse_row_and_column(const JsonValue& json) {
  const std::vector<JsonValue> pair = json.elements();
  if (pair.size() != 2) {
    json.reject("expected [rows, columns], but found {}", counted(std::ssize(pair), "value"));
  }
  return {pair[0].as_int64(), pair[1].as_int64()};
}

Block parse_block(const JsonValue& json) {
  json.check_keys({"shard_offsets", "shard_sizes", "placement", "spill", "cache_bytes"});
  const auto [row_offset, column_offset] = parse_row_and_column(json.at("shard_offsets"));
  const auto [rows, columns] = parse_row_and_column(json.at("shard_sizes"));
  return {row_offset, column_offset, rows, columns};
}

// Of a table or a shard, which states both fields or neither.
std::optional<ShardStorage> parse_storage(const JsonValue& json) {
  if (!json.find("spill") && !json.find("cache_bytes")) return std::nullopt;
  ShardStorage storage{json.at("spill").as_enum<Spill>()};
  if (storage.spills() || json.find("cache_bytes"))
    storage.cache_bytes = json.at("cache_bytes").as_size();
  return storage;
}

void write_storage(JsonWriter& json, const ShardStorage& storage) {
  if (storage != ShardStorage{})
    json.field("spill", storage.spill).field("cache_bytes", storage.cache_bytes);
}

// Whether the rank exists is for check_plan(), which cannot tell that no world size would have it.
int parse_rank(const JsonValue& json) {
  const int rank = json.as_int();
  return rank < kMaxWorldSize ? rank : json.as_int(0, kMaxWorldSize - 1);
}

int parse_placement_rank(const JsonValue& shard) {
  const std::optional<JsonValue> placement = shard.find("placement");
  if (!placement)
    shard.reject("it has no rank; give the table 'ranks', or the shard a 'placement'");
  constexpr std::string_view kPrefix = "rank:";
  const std::string text = placement->as_string();
  if (text.starts_with(kPrefix)) {
    int rank = 0;
    const char* const end = text.data() + text.size();
    const auto [rest, error] = std::from_chars(text.data() + kPrefix.size(), end, rank);
    if (error == std::errc() && (rest == end || *rest == '/')) return rank;
  }
  placement->reject_as_not("a placement such as \"rank:1/cpu\"");
}

TableSharding parse_table(std::string_view module_path, const JsonValue& json) {
  json.check_keys({"sharding_type", "compute_kernel", "ranks", "shards", "spill", "cache_bytes"});
  TableSharding table{std::string(module_path), std::string(json.key()),
                      parse_sharding_type(json.at("sharding_type"))};
  const std::optional<JsonValue> shards = json.find("shards");
  if (shards) table.shards = shards->as_list(parse_block);
  const ShardStorage of_table = parse_storage(json).value_or(ShardStorage{});
  table.storage =
      table.shards.empty() ? std::vector{of_table} : shards->as_list([&](const JsonValue& shard) {
        return parse_storage(shard).value_or(of_table);
      });
  if (std::ranges::count(table.storage, ShardStorage{}) == std::ssize(table.storage))
    table.storage.clear();
  // `ranks` comes first, because TorchRec places every shard of an uneven row cut on "rank:0".
  if (const auto ranks = json.find("ranks")) {
    table.ranks = ranks->as_list(parse_rank);
  } else if (shards) {
    table.ranks = shards->as_list(parse_placement_rank);
  }
  return table;
}

std::string placement_of(int rank, const Topology& topology) {
  const std::string prefix = "rank:" + std::to_string(rank);
  if (topology.compute_device == DeviceType::kCpu) return prefix + "/cpu";
  const int per_host = topology.local_world_size;
  return prefix + "/cuda:" + std::to_string(per_host > 0 ? rank % per_host : rank);
}

// Whether a reader would work the table's shards out from its ranks alone.
bool has_even_shards(const TableSharding& table) {
  if (table.shards.empty() || table.shards.size() != table.ranks.size() || !table.storage.empty())
    return false;
  const Block& last = table.shards.back();
  if (!within(last.row_offset, kMaxTableBytes) || !within(last.rows, kMaxTableBytes) ||
      !within(last.column_offset, kMaxEmbeddingDim) || !within(last.columns, kMaxEmbeddingDim))
    return false;
  const TableConfig spanned{.num_embeddings = last.row_offset + last.rows,
                            .embedding_dim = last.column_offset + last.columns};
  return std::ranges::equal(table.shards, even_shards(spanned, table.sharding_type, table.ranks),
                            std::equal_to<Block>());
}

void write_briefly(JsonWriter& json, const TableSharding& table, int world_size) {
  json.key(table.table).begin_object(JsonLayout::kOneLine);
  json.field("sharding_type", table.sharding_type);
  if (table.sharding_type != ShardingType::kReplicated ||
      !std::ranges::equal(table.ranks, std::views::iota(0, world_size)))
    json.field("ranks", table.ranks);
  json.end();
}

void write_table(JsonWriter& json, const TableSharding& table, const Topology& topology) {
  json.key(table.table).begin_object();
  json.field("sharding_type", table.sharding_type).field("compute_kernel", "quant");
  json.field("ranks", table.ranks);
  const bool by_shard = table.storage.size() == table.shards.size();
  if (!by_shard && table.storage.size() > 1) {
    refuse("table {} has several entries of storage, so it must state as many shards",
           in_quotes(table.table));
  }
  if (!by_shard && !table.storage.empty()) write_storage(json, table.storage.front());
  if (!table.shards.empty()) {
    json.key("shards").begin_array();
    for (size_t i = 0; i < table.shards.size(); ++i) {
      const Block& block = table.shards[i];
      json.begin_object(JsonLayout::kOneLine);
      json.field("shard_offsets", std::array{block.row_offset, block.column_offset});
      json.field("shard_sizes", std::array{block.rows, block.columns});
      if (i < table.ranks.size()) json.field("placement", placement_of(table.ranks[i], topology));
      if (by_shard) write_storage(json, table.storage[i]);
      json.end();
    }
    json.end();
  }
  json.end();
}

void write_estimate(JsonWriter& json, const PlanEstimate& estimate) {
  json.key("estimate").begin_object();
  json.field("score_ms", estimate.score_ms).field("lower_bound_ms", estimate.lower_bound_ms);
  if (estimate.predicted_ms > 0) json.field("predicted_ms", estimate.predicted_ms);
  json.key("ranks").begin_array();
  for (const RankEstimate& rank : estimate.ranks) {
    json.begin_object(JsonLayout::kOneLine);
    json.field("time_ms", rank.time_ms).field("bytes", rank.bytes).end();
  }
  json.end().end();
}

FleetSize parse_fleet(const JsonValue& json) {
  json.check_keys({"replicas", "front_ends", "cores", "threads", "front_end_share"});
  const FleetSize fleet{json.at("replicas").as_int(1, kMaxReplicas),
                        json.at("front_ends").as_int(0), json.at("cores").as_int(1, kMaxCores),
                        json.at("threads").as_int(1, kMaxCores),
                        json.at("front_end_share").as_double()};
  if (!(fleet.front_end_share >= 0 && fleet.front_end_share < 1))
    json.at("front_end_share").reject_as_not("a share from 0 to below 1");
  return fleet;
}

void write_purpose(JsonWriter& json, const ShardingPlan& plan) {
  if (plan.batch_size != 0) json.field("batch_size", plan.batch_size);
  if (plan.topology) {
    Topology topology = *plan.topology;
    topology.world_size = plan.world_size;
    json.key("topology").begin_object(JsonLayout::kOneLine);
    write_topology_fields(topology, json);
    json.end();
  }
  if (const std::optional<FleetSize>& fleet = plan.fleet) {
    json.key("fleet").begin_object(JsonLayout::kOneLine).field("replicas", fleet->replicas);
    json.field("front_ends", fleet->front_ends).field("cores", fleet->cores);
    json.field("threads", fleet->threads).field("front_end_share", fleet->front_end_share).end();
  }
}

// Modules in order of first appearance.
std::vector<std::vector<const TableSharding*>> group_by_module(const ShardingPlan& plan) {
  std::vector<std::vector<const TableSharding*>> modules;
  std::unordered_map<std::string_view, size_t> index;
  for (const TableSharding& table : plan.tables) {
    const auto [entry, is_new] = index.try_emplace(table.module_path, modules.size());
    if (is_new) modules.emplace_back();
    modules[entry->second].push_back(&table);
  }
  return modules;
}

}  // namespace

ShardingType parse_sharding_type(const JsonValue& json) {
  const std::string word = json.is_string() ? json.as_string() : "";
  if (equal_ignoring_case(word, "replicated")) return ShardingType::kReplicated;
  if (equal_ignoring_case(word, "table_row_wise")) return ShardingType::kRowWise;
  if (equal_ignoring_case(word, "table_column_wise")) return ShardingType::kColumnWise;
  return json.as_enum<ShardingType>();
}

ShardingPlan parse_plan(const JsonValue& json) {
  json.check_version();
  json.check_keys({"version", "world_size", "row_alignment", "batch_size", "topology", "fleet",
                   "estimate", "plan"});
  ShardingPlan plan;
  if (const auto v = json.find("world_size")) plan.world_size = v->as_int(1, kMaxWorldSize);
  if (const auto v = json.find("row_alignment")) plan.row_alignment = v->as_size();
  if (const auto v = json.find("batch_size")) plan.batch_size = v->as_int64(1, kMaxBatchSize);
  if (const auto v = json.find("topology")) {
    plan.topology = parse_topology(*v);
    const int stated = std::exchange(plan.topology->world_size, 0);
    if (plan.world_size == 0) plan.world_size = stated;
  }
  if (const auto v = json.find("fleet")) plan.fleet = parse_fleet(*v);
  for (const JsonValue& module : json.at("plan").named_members()) {
    if (const auto type = module.find("sharding_type"); type && type->is_string()) {
      module.reject("a table must be inside its module: {{\"plan\": {{\"ebc\": {{{}: ...}}}}}}",
                    JsonWriter().value(module.key()).finish());
    }
    for (const JsonValue& table : module.named_members()) {
      if (std::ssize(plan.tables) == kMaxTables) {
        json.reject("the plan has more than the limit of {} tables", kMaxTables);
      }
      plan.tables.push_back(parse_table(module.key(), table));
    }
  }
  return plan;
}

ShardingPlan read_plan(const std::filesystem::path& path) {
  return parse_plan(read_json_file(path));
}

std::string format_plan(const ShardingPlan& plan, const Topology& topology) {
  JsonWriter json;
  json.begin_object().field("version", kFormatVersion);
  if (plan.world_size != 0) json.field("world_size", plan.world_size);
  if (plan.row_alignment != 0) json.field("row_alignment", plan.row_alignment);
  write_purpose(json, plan);
  if (plan.estimate) write_estimate(json, *plan.estimate);
  int64_t shards = 0;
  for (const TableSharding& table : plan.tables) shards += std::ssize(table.shards);
  json.key("plan").begin_object();
  for (const auto& tables : group_by_module(plan)) {
    json.key(tables.front()->module_path).begin_object();
    for (const TableSharding* table : tables) {
      if (shards > kMostShardsListed && has_even_shards(*table)) {
        write_briefly(json, *table, plan.world_size);
      } else {
        write_table(json, *table, topology);
      }
    }
    json.end();
  }
  std::string text = json.end().end().finish();
  if (std::ssize(text) > kMaxJsonBytes) {
    refuse("the plan would take {}, which is over the limit of {} for a JSON file",
           format_bytes(std::ssize(text)), format_bytes(kMaxJsonBytes));
  }
  return text;
}

}  // namespace shardwright
