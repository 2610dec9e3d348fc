#include "shardwright/formats/config_json.h"

#include <algorithm>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/limits.h"
#include "shardwright/core/text.h"
#include "shardwright/formats/constraints_json.h"
#include "shardwright/formats/id_map_json.h"
#include "shardwright/formats/json_writer.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/formats/topology_json.h"

namespace shardwright {
namespace {

// The plain modules are in the order of their kinds too.
constexpr std::array kCollectionKinds = enum_names(ModuleKind{});
constexpr std::array kModuleWords = {kCollectionKinds[0], kCollectionKinds[1], kCollectionKinds[2],
                                     "EmbeddingBag", "Embedding"};

const char* kind_name(const ModuleConfig& module) {
  return kModuleWords.at(static_cast<size_t>(module.kind) +
                         (module.is_plain ? kCollectionKinds.size() : 0));
}

std::vector<int64_t> parse_counts(const JsonValue& json, int64_t least) {
  return json.as_list([&](const JsonValue& count) { return count.as_int64(least, kMaxBatchSize); });
}

TableConfig parse_table(const JsonValue& json) {
  json.check_keys({"name", "num_embeddings", "embedding_dim", "feature_names", "pooling",
                   "data_type", "is_weighted", "pooling_factors", "batch_sizes",
                   "max_feature_lengths", "num_embeddings_post_pruning", "constraints", "tied_to",
                   "id_map", "zipf_exponent", "count"});
  TableConfig table;
  table.name = json.at("name").as_string();
  if (table.name.empty()) json.at("name").reject("a table's name cannot be empty");
  table.num_embeddings = json.at("num_embeddings").as_int64(1);
  table.embedding_dim = json.at("embedding_dim").as_int64(1, kMaxEmbeddingDim);
  if (const auto v = json.find("feature_names")) table.feature_names = v->as_strings();
  if (const auto v = json.find("pooling")) table.pooling = v->as_enum<Pooling>();
  if (const auto v = json.find("data_type")) table.data_type = v->as_enum<DataType>();
  if (const auto v = json.find("is_weighted")) table.is_weighted = v->as_bool();
  if (const auto v = json.find("pooling_factors")) {
    table.pooling_factors = v->as_list([](const JsonValue& factor) { return factor.as_double(); });
  }
  if (const auto v = json.find("batch_sizes")) table.batch_sizes = parse_counts(*v, 1);
  if (const auto v = json.find("max_feature_lengths")) {
    table.max_feature_lengths = parse_counts(*v, 0);
  }
  if (const auto v = json.find("num_embeddings_post_pruning")) {
    table.num_embeddings_post_pruning = v->as_int64(1, table.num_embeddings);
  }
  if (const auto v = json.find("constraints")) table.constraints = parse_constraints(*v);
  if (const auto v = json.find("tied_to")) table.tied_to = v->as_string();
  if (const auto v = json.find("id_map")) table.id_map = parse_id_map(*v);
  if (const auto v = json.find("zipf_exponent")) table.zipf_exponent = v->as_double();
  return table;
}

// Roughly what the table's names and lists take once it is completed and written out.
int64_t written_bytes(const std::string& module_path, const TableConfig& table) {
  constexpr size_t kBytesPerFeature = 16;
  const Constraints& constraints = table.constraints;
  const size_t features =
      std::max({table.feature_names.size(), table.pooling_factors.size(), table.batch_sizes.size(),
                table.max_feature_lengths.size(), size_t{1}});
  size_t bytes = features * (module_path.size() + table.name.size() + kBytesPerFeature);
  for (const std::string& name : table.feature_names) bytes += name.size();
  if (constraints.ranks) bytes += constraints.ranks->size() * 4;
  if (constraints.sharding_types) bytes += constraints.sharding_types->size() * 10;
  if (constraints.colocate) bytes += constraints.colocate->size();
  if (table.tied_to) bytes += table.tied_to->size();
  if (table.id_map) bytes += table.id_map->output_segments.size() * 8;
  return static_cast<int64_t>(bytes);
}

// Expands `count` and globs, within the limits that the config would meet if it were written out.
class ModelReader {
 public:
  explicit ModelReader(const JsonValue& json) : json_(json), patterns_(json.find("constraints")) {}

  Model read() && {
    const std::optional<JsonValue> modules = json_.find("modules");
    const std::optional<JsonValue> tables = json_.find("tables");
    if (modules && tables) json_.reject("it has both 'modules' and 'tables'; keep one");
    if (!modules && !tables) json_.reject("a model config needs 'tables' or 'modules'");
    Model model;
    if (const auto v = json_.find("batch_size")) model.batch_size = v->as_int64(1, kMaxBatchSize);
    for (const JsonValue& module : tables ? std::vector{json_} : modules->elements()) {
      count_tables(module);
    }
    if (tables) {
      read_tables(*tables, model.modules.emplace_back());
    } else {
      model.modules = modules->as_list([&](const JsonValue& json) { return read_module(json); });
    }
    try {
      model = complete_model(std::move(model));
    } catch (const Error& error) {
      json_.reject("{}", error.what());
    }
    patterns_.check_all_used(model);
    return model;
  }

 private:
  static int64_t copies_of(const JsonValue& table) {
    const std::optional<JsonValue> count = table.find("count");
    return count ? count->as_int64(1) : 1;
  }

  // Before any is made.
  void count_tables(const JsonValue& module) {
    const std::optional<JsonValue> list = module.find("tables");
    if (!list) return;
    for (const JsonValue& json : list->elements()) {
      tables_ = saturating_add(tables_, copies_of(json));
      if (tables_ > kMaxTables) {
        json.reject("with it the model has more than the limit of {} tables", kMaxTables);
      }
    }
  }

  ModuleConfig read_module(const JsonValue& json) {
    json.check_keys({"path", "kind", "tables"});
    ModuleConfig module;
    if (const auto v = json.find("path")) module.path = v->as_string();
    if (const auto v = json.find("kind")) {
      const size_t word = v->as_one_of(kModuleWords);
      module.is_plain = word >= kCollectionKinds.size();
      module.kind = static_cast<ModuleKind>(word % kCollectionKinds.size());
    }
    read_tables(json.at("tables"), module);
    return module;
  }

  void read_tables(const JsonValue& list, ModuleConfig& module) {
    for (const JsonValue& json : list.elements()) {
      const TableConfig original = parse_table(json);
      const int64_t copies = copies_of(json);
      for (int64_t i = 0; i < copies; ++i) {
        TableConfig& table = module.tables.emplace_back(original);
        if (json.find("count")) table.name += "_" + std::to_string(i);
        patterns_.apply(module.path, table);
        bytes_ += written_bytes(module.path, table);
        if (bytes_ > kMaxJsonBytes) {
          json.reject("written out in full, the config would exceed the limit of {}",
                      format_bytes(kMaxJsonBytes));
        }
      }
    }
  }

  const JsonValue& json_;
  ConstraintPatterns patterns_;
  int64_t tables_ = 0;
  int64_t bytes_ = 0;
};

void write_table(JsonWriter& json, const TableConfig& table) {
  const auto list_field = [&](std::string_view key, const auto& list) {
    if (!list.empty()) json.field(key, list);
  };
  json.begin_object(JsonLayout::kOneLine).field("name", table.name);
  json.field("num_embeddings", table.num_embeddings).field("embedding_dim", table.embedding_dim);
  list_field("feature_names", table.feature_names);
  json.field("pooling", table.pooling).optional_field("data_type", table.data_type);
  if (table.is_weighted) json.field("is_weighted", true);
  list_field("pooling_factors", table.pooling_factors);
  list_field("batch_sizes", table.batch_sizes);
  json.optional_field("zipf_exponent", table.zipf_exponent);
  list_field("max_feature_lengths", table.max_feature_lengths);
  json.optional_field("num_embeddings_post_pruning", table.num_embeddings_post_pruning);
  json.optional_field("tied_to", table.tied_to);
  if (table.id_map) write_id_map(json.key("id_map"), *table.id_map);
  if (table.constraints != Constraints()) {
    write_constraints(json.key("constraints"), table.constraints);
  }
  json.end();
}

std::optional<JsonValue> stored_json(const SafetensorsFile& checkpoint) {
  const auto entry = checkpoint.metadata().find(kConfigMetadataKey);
  if (entry == checkpoint.metadata().end()) return std::nullopt;
  return parse_json(entry->second, checkpoint.origin() + ": " + kConfigMetadataKey);
}

}  // namespace

Config parse_config(const JsonValue& json, const ShardingPlan& defaults) {
  json.check_version();
  json.check_keys({"version", "batch_size", "topology", "modules", "tables", "constraints"});
  Config config{ModelReader(json).read(), defaults.topology.value_or(Topology{})};
  if (defaults.batch_size != 0 && !json.find("batch_size"))
    config.model.batch_size = defaults.batch_size;
  if (const auto v = json.find("topology")) config.topology = parse_topology(*v, config.topology);
  return config;
}

Config read_config(const std::filesystem::path& path, const ShardingPlan& defaults) {
  if (!is_safetensors(path)) return parse_config(read_json_file(path), defaults);
  if (const std::optional<JsonValue> json = stored_json(SafetensorsFile(path)))
    return parse_config(*json, defaults);
  refuse(
      "{} is a checkpoint with no model config (metadata key '{}'); give a JSON config, and this "
      "file as the weights",
      in_quotes(path.native()), kConfigMetadataKey);
}

Config parse_config(const JsonValue& json) { return parse_config(json, {}); }

Config read_config(const std::filesystem::path& path) { return read_config(path, {}); }

void drop_other_device(const ShardingPlan& defaults, Topology& topology) {
  const std::optional<Topology>& recorded = defaults.topology;
  if (!recorded || recorded->compute_device == topology.compute_device) return;
  if (topology.spill == recorded->spill) topology.spill = Spill::kNone;
  for (const CostField& field : kCostFields) {
    if (topology.costs.*field.member == recorded->costs.*field.member)
      (topology.costs.*field.member).reset();
  }
}

std::optional<Config> stored_config(const SafetensorsFile& checkpoint) {
  const std::optional<JsonValue> json = stored_json(checkpoint);
  return json ? std::optional(parse_config(*json)) : std::nullopt;
}

std::string format_config(const Model& model, const Topology& topology) {
  JsonWriter json;
  json.begin_object().field("version", kFormatVersion).field("batch_size", model.batch_size);
  if (topology != Topology{}) {
    write_topology_fields(topology, json.key("topology").begin_object(JsonLayout::kOneLine));
    json.end();
  }
  json.key("modules").begin_array();
  for (const ModuleConfig& module : model.modules) {
    json.begin_object().field("path", module.path).field("kind", kind_name(module));
    json.key("tables").begin_array();
    for (const TableConfig& table : module.tables) write_table(json, table);
    json.end().end();
  }
  return json.end().end().finish();
}

}  // namespace shardwright
