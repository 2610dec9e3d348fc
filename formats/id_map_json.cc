#include "shardwright/formats/id_map_json.h"

#include <string_view>
#include <vector>

namespace shardwright {
namespace {

// Calls visit(name, member) for each field of the kind.
template <typename Visit>
void for_each_field(IdMapKind kind, const Visit& visit) {
  using Map = IdMapConfig;
  if (kind == IdMapKind::kSorted || kind == IdMapKind::kHashed) {
    visit("input_hash_size", &Map::input_hash_size);
  }
  if (kind == IdMapKind::kSorted) visit("use_saved_segments", &Map::use_saved_segments);
  if (kind == IdMapKind::kHashed) {
    visit("total_num_buckets", &Map::total_num_buckets);
    visit("output_segments", &Map::output_segments);
    visit("max_probe", &Map::max_probe);
    visit("inference_dispatch_div_train_world_size", &Map::inference_dispatch_div_train_world_size);
    visit("opt_in_prob", &Map::opt_in_prob);
    visit("percent_reserved_slots", &Map::percent_reserved_slots);
    visit("disable_fallback", &Map::disable_fallback);
  }
  if (kind == IdMapKind::kKeys) {
    visit("first_row", &Map::first_row);
    visit("miss_row", &Map::miss_row);
  }
}

void read(const JsonValue& json, bool& value) { value = json.as_bool(); }
void read(const JsonValue& json, double& value) { value = json.as_double(); }
void read(const JsonValue& json, int64_t& value) { value = json.as_int64(); }
void read(const JsonValue& json, std::optional<int64_t>& value) { value = json.as_int64(); }
void read(const JsonValue& json, std::vector<int64_t>& values) {
  values = json.as_list([](const JsonValue& element) { return element.as_int64(); });
}

}  // namespace

IdMapConfig parse_id_map(const JsonValue& json) {
  IdMapConfig map{json.at("kind").as_enum<IdMapKind>()};
  std::vector<std::string_view> keys = {"kind"};
  for_each_field(map.kind, [&](std::string_view name, auto member) {
    keys.push_back(name);
    if (const auto value = json.find(name)) read(*value, map.*member);
  });
  json.check_keys(keys);
  return map;
}

void write_id_map(JsonWriter& json, const IdMapConfig& map) {
  json.begin_object(JsonLayout::kOneLine).field("kind", map.kind);
  const IdMapConfig defaults;
  for_each_field(map.kind, [&](std::string_view name, auto member) {
    if (map.*member != defaults.*member) json.field(name, map.*member);
  });
  json.end();
}

}  // namespace shardwright
