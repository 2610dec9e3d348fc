#include "shardwright/quant/checkpoint_names.h"

namespace shardwright {
namespace {

std::string member(const ModuleConfig& module, const std::string& name) {
  return module.path.empty() ? name : module.path + "." + name;
}

}  // namespace

std::vector<std::string> table_prefixes(TableRef table) {
  const ModuleConfig& module = *table.module;
  const std::string& name = table.config->name;
  if (module.kind == ModuleKind::kSequence) return {member(module, "embeddings." + name)};
  std::vector<std::string> prefixes = {member(module, "embedding_bags." + name)};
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
