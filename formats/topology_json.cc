#include "shardwright/formats/topology_json.h"

#include <array>

#include "shardwright/core/limits.h"
#include "shardwright/formats/json_writer.h"

namespace shardwright {
namespace {

std::vector<int64_t> parse_memory(const JsonValue& json) {
  if (!json.is_array()) return {json.as_size()};
  std::vector<int64_t> sizes = json.as_list([](const JsonValue& size) { return size.as_size(); });
  if (sizes.empty()) json.reject("the list is empty; give one size, or one for each rank");
  return sizes;
}

ScalarType parse_output_dtype(const JsonValue& json) {
  constexpr std::array kTypes = {ScalarType::kFloat32, ScalarType::kFloat16, ScalarType::kBFloat16};
  return kTypes[json.as_one_of(std::array{"fp32", "fp16", "bf16"})];
}

CostConstants parse_costs(const JsonValue& json, CostConstants base) {
  std::vector<std::string_view> keys;
  keys.reserve(kCostFields.size());
  for (const CostField& field : kCostFields) keys.push_back(field.name);
  json.check_keys(keys);
  for (const CostField& field : kCostFields) {
    if (const auto v = json.find(field.name)) base.*field.member = v->as_double();
  }
  return base;
}

}  // namespace

Topology parse_topology(const JsonValue& json, Topology base) {
  json.check_version();
  json.check_keys({"version", "world_size", "local_world_size", "compute_device", "serving",
                   "memory", "reserve_fraction", "reserve_bytes", "row_alignment", "max_in_flight",
                   "output_dtype", "costs", "spill", "host_memory"});
  if (const auto v = json.find("world_size")) base.world_size = v->as_int(1, kMaxWorldSize);
  if (const auto v = json.find("local_world_size")) {
    base.local_world_size = v->as_int(1, kMaxWorldSize);
  }
  if (const auto v = json.find("compute_device")) base.compute_device = v->as_enum<DeviceType>();
  if (const auto v = json.find("serving")) base.serving = v->as_enum<Serving>();
  if (const auto v = json.find("memory")) base.memory_bytes = parse_memory(*v);
  if (const auto v = json.find("reserve_fraction")) base.reserve_fraction = v->as_double();
  if (const auto v = json.find("reserve_bytes")) base.reserve_bytes = v->as_size();
  if (const auto v = json.find("row_alignment")) base.row_alignment = v->as_size();
  if (const auto v = json.find("max_in_flight")) base.max_in_flight = v->as_int(1);
  if (const auto v = json.find("output_dtype")) base.output_dtype = parse_output_dtype(*v);
  if (const auto v = json.find("costs")) base.costs = parse_costs(*v, base.costs);
  if (const auto v = json.find("spill")) base.spill = v->as_enum<Spill>();
  if (const auto v = json.find("host_memory")) base.host_memory_bytes = v->as_size();
  return base;
}

Topology read_topology(const std::filesystem::path& path, Topology base) {
  return parse_topology(read_json_file(path), std::move(base));
}

void write_topology_fields(const Topology& topology, JsonWriter& json) {
  const Topology defaults;
  const auto state = [&](std::string_view key, auto member) {
    if (topology.*member != defaults.*member) json.field(key, topology.*member);
  };
  state("world_size", &Topology::world_size);
  state("local_world_size", &Topology::local_world_size);
  state("compute_device", &Topology::compute_device);
  state("serving", &Topology::serving);
  state("memory", &Topology::memory_bytes);
  state("reserve_fraction", &Topology::reserve_fraction);
  state("reserve_bytes", &Topology::reserve_bytes);
  state("row_alignment", &Topology::row_alignment);
  state("max_in_flight", &Topology::max_in_flight);
  state("output_dtype", &Topology::output_dtype);
  state("spill", &Topology::spill);
  json.optional_field("host_memory", topology.host_memory_bytes);
  if (topology.costs == defaults.costs) return;
  json.key("costs").begin_object();
  for (const CostField& field : kCostFields) {
    json.optional_field(field.name, topology.costs.*field.member);
  }
  json.end();
}

std::string format_topology(const Topology& topology) {
  JsonWriter json;
  json.begin_object().field("version", kFormatVersion);
  write_topology_fields(topology, json);
  return json.end().finish();
}

}  // namespace shardwright
