#include "shardwright/quant/checkpoint_names.h"

namespace shardwright {
namespace {

std::string member(const ModuleConfig& module, const std::string& name) {
  return module.path.empty() ? name : module.path + "." + name;
}

// A member of the wrapper that has the module as `child`, or else of the module itself.
std::string sibling(const ModuleConfig& module, const std::string& child, const std::string& name) {
  if (!("." + module.path).ends_with("." + child)) return member(module, name);
  return module.path.substr(0, module.path.size() - child.size()) + name;
}

}  // namespace

std::vector<std::string> id_map_tensor_names(TableRef table, IdMapKind kind) {
  if (kind == IdMapKind::kModulo) return {};
  if (kind == IdMapKind::kKeys) return {table_prefixes(table).front() + ".weight_id"};
  const std::string prefix =
      sibling(*table.module, "_embedding_module",
              "_managed_collision_collection._managed_collision_modules." + table.config->name);
  if (kind == IdMapKind::kHashed)
    return {prefix + "._hash_zch_identities", prefix + "._hash_zch_bucket"};
  return {prefix + "._mch_sorted_raw_ids", prefix + "._mch_remapped_ids_mapping",
          prefix + "._output_segments_tensor"};
}

std::vector<std::string> id_map_tensor_names(TableRef table) {
  return id_map_tensor_names(table, table.config->id_map.value_or(IdMapConfig{}).kind);
}

std::string itep_tensor_name(TableRef table) {
  const bool is_sequence = table.module->kind == ModuleKind::kSequence;
  return sibling(*table.module, is_sequence ? "_embedding_collection" : "_embedding_bag_collection",
                 "_itep_module." + table.config->name + "_itp_address_lookup");
}

std::vector<std::string> table_prefixes(TableRef table) {
  const ModuleConfig& module = *table.module;
  const std::string& name = table.config->name;
  if (module.is_plain) return {module.path};
  const std::string held =
      (module.kind == ModuleKind::kSequence ? "embeddings." : "embedding_bags.") + name;
  std::vector<std::string> prefixes = {member(module, held)};
  // For a config that names the managed-collision wrapper.
  if (table.config->id_map) prefixes.push_back(member(module, "_embedding_module." + held));
  if (module.kind == ModuleKind::kPositionWeighted) {
    prefixes.push_back(member(module, "_embedding_bag_collection.embedding_bags." + name));
  }
  return prefixes;
}

std::vector<std::string> table_tensor_names(TableRef table) {
  std::vector<std::string> names;
  for (const std::string& prefix : table_prefixes(table)) {
    for (const char* suffix : {kWeightSuffix, kScaleSuffix, kBiasSuffix, kRemappingSuffix}) {
      names.push_back(prefix + suffix);
    }
  }
  return names;
}

std::vector<std::string> position_weight_names(const ModuleConfig& module,
                                               std::string_view feature) {
  // A quantized module, then a float one. Each has a collection of weights, a dict of modules, or
  // that dict inside a FeatureProcessorDictWrapper.
  std::vector<std::string> names;
  for (const std::string processor : {"feature_processor.", "_feature_processors."}) {
    const std::string prefix = member(module, processor);
    names.push_back(std::string(prefix).append("position_weights.").append(feature));
    for (const char* wrapper : {"", "_feature_processors."}) {
      names.push_back(
          std::string(prefix).append(wrapper).append(feature).append(".position_weight"));
    }
  }
  return names;
}

std::string bookkeeping_prefix(const ModuleConfig& module) { return member(module, "tbes."); }

}  // namespace shardwright
