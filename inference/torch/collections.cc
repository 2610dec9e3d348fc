#include "shardwright/inference/torch/collections.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <ostream>
#include <unordered_set>
#include <utility>

#include "shardwright/core/error.h"
#include "shardwright/inference/torch/tensor_bridge.h"
#include "shardwright/inference/torch/ties.h"
#include "shardwright/quant/checkpoint_names.h"

namespace shardwright {
namespace {

// Of the names that checkpoints use, these are a float TorchRec module's.
std::string float_table_prefix(TableRef table) { return table_prefixes(table).back(); }

std::string float_position_weight_name(const ModuleConfig& module, const std::string& feature) {
  return (module.path.empty() ? "" : module.path + ".") + "_feature_processors.position_weights." +
         feature;
}

// Calls visit(path, module) on `module` and all below it, parents first. Unlike Module::apply(), it
// works on a module that no shared_ptr owns, and from within a constructor.
template <typename Visit>
void walk(const torch::nn::Module& module, const std::string& path, const Visit& visit) {
  visit(path, module);
  for (const auto& child : module.named_children()) {
    walk(*child.value(), path.empty() ? child.key() : path + "." + child.key(), visit);
  }
}

KeyedTensor empty_output(const GroupedLookup& lookup) {
  std::vector<std::string> keys;
  std::vector<int64_t> dims;
  for (const ModelOutput& output : lookup.outputs()) {
    keys.push_back(output.name);
    dims.push_back(output.dim);
  }
  return {std::move(keys), std::move(dims), at::empty({0, lookup.matrices().front().columns})};
}

}  // namespace

CollectionTables::CollectionTables(ModuleKind kind, std::vector<TableConfig> tables,
                                   at::Device device)
    : config_(complete_model({.modules = {{"", kind, std::move(tables)}}}).modules.front()) {
  const at::TensorOptions options = at::TensorOptions(device).dtype(at::kFloat);
  std::map<std::string_view, at::Tensor>
      position_weights;  // Tables that share a feature share them.
  for (const TableConfig& table : config_.tables) {
    if (table.id_map) {
      refuse(
          "table {} has an id_map, which a LibTorch collection does not apply; serve it with a "
          "ShardedModel",
          in_quotes(table.name));
    }
    at::Tensor weight = at::empty({table.rows(), table.embedding_dim}, options);
    const double bound = std::sqrt(1 / static_cast<double>(table.num_embeddings));
    if (!device.is_meta()) weight.uniform_(-bound, bound);
    FloatTable& tensors = floats_.emplace_back(FloatTable{weight.requires_grad_()});
    for (size_t f = 0; f < table.feature_names.size(); ++f) {
      const int64_t count = table.position_weight_count(f);
      const auto [entry, is_new] = position_weights.try_emplace(table.feature_names[f]);
      at::Tensor& shared = entry->second;
      if (is_new && count > 0) shared = at::ones({count}, options).requires_grad_();
      if (const int64_t before = shared.defined() ? shared.size(0) : 0; before != count) {
        refuse(
            "table {}: max_feature_lengths gives feature {} {}, but an earlier table gives it {}",
            in_quotes(table.name), in_quotes(entry->first), count, before);
      }
      tensors.position_weights.push_back(shared);
    }
  }
}

NamedTensors CollectionTables::named_tensors(const std::string& path) const {
  const ModuleConfig module{path, config_.kind};
  NamedTensors tensors;
  std::unordered_set<std::string_view> features;
  for (size_t t = 0; t < floats_.size(); ++t) {
    const TableConfig& config = config_.tables[t];
    const FloatTable& table = floats_[t];
    const std::string prefix = float_table_prefix({&module, &config});
    tensors.emplace_back(prefix + kWeightSuffix, table.weight);
    if (table.index_remapping.defined()) {
      tensors.emplace_back(prefix + kRemappingSuffix, table.index_remapping);
    }
    for (size_t f = 0; f < config.feature_names.size(); ++f) {
      const std::string& feature = config.feature_names[f];
      if (!table.position_weights[f].defined() || !features.insert(feature).second) continue;
      tensors.emplace_back(float_position_weight_name(module, feature), table.position_weights[f]);
    }
  }
  return tensors;
}

void CollectionTables::set_index_remapping(size_t table, const at::Tensor& rows) {
  const TableConfig& config = config_.tables[table];
  const std::string what = "the index_remapping of table " + in_quotes(config.name);
  if (!config.num_embeddings_post_pruning) {
    refuse("{} needs the config to state num_embeddings_post_pruning", what);
  }
  const TensorView view = view_tensor(rows, what);
  if (!is_index_type(view.type) || view.dims != 1 || view.rows() != config.num_embeddings) {
    refuse("{} is {}, but must be int32 or int64 [{}]", what, describe_tensor(view),
           config.num_embeddings);
  }
  for (const at::Tensor& extreme : {rows.argmin(), rows.argmax()}) {
    const auto id = extreme.item<int64_t>();
    const auto row = rows[id].item<int64_t>();
    if (row >= -1 && row < config.rows()) continue;
    refuse("{} sends id {} to row {}, but rows are 0 to {}, or -1 if pruned", what, id, row,
           config.rows() - 1);
  }
  floats_[table].index_remapping = rows.clone();
  if (listener_) listener_();
}

void CollectionTables::replace(QuantizedTables tables) {
  for (size_t t = 0; t < config_.tables.size(); ++t) {
    config_.tables[t].data_type = tables.config().tables[t].data_type;
  }
  quantized_ = std::move(tables);
  floats_.clear();
  if (listener_) listener_();
  const std::lock_guard lock(selections_mutex_);
  for (const std::weak_ptr<EngineSelection>& selection : selections_) {
    if (const std::shared_ptr<EngineSelection> alive = selection.lock()) alive->engine.reset();
  }
}

void CollectionTables::add_selection(const std::shared_ptr<EngineSelection>& selection) {
  const std::lock_guard lock(selections_mutex_);
  std::erase_if(selections_, [](const auto& other) { return other.expired(); });
  selections_.push_back(selection);
}

std::vector<FoundCollection> find_collections(const torch::nn::Module& root) {
  std::vector<FoundCollection> found;
  std::unordered_set<const CollectionModule*> seen;
  walk(root, "", [&](const std::string& path, const torch::nn::Module& module) {
    const auto* collection = dynamic_cast<const CollectionModule*>(&module);
    if (collection != nullptr && seen.insert(collection).second) {
      found.push_back({path, collection->tables_});
    }
  });
  return found;
}

NamedTensors find_dense_tensors(const torch::nn::Module& root) {
  NamedTensors found;
  walk(root, "", [&](const std::string& path, const torch::nn::Module& module) {
    if (dynamic_cast<const CollectionModule*>(&module) != nullptr) return;
    for (const auto& tensors : {module.named_parameters(false), module.named_buffers(false)}) {
      for (const auto& tensor : tensors) {
        found.emplace_back(path.empty() ? tensor.key() : path + "." + tensor.key(), tensor.value());
      }
    }
  });
  return found;
}

Model model_of(const std::vector<FoundCollection>& collections) {
  if (collections.empty()) {
    refuse("the module holds no embedding collection; was it passed to register_module()?");
  }
  Model model;
  for (const FoundCollection& collection : collections) {
    model.modules.emplace_back(collection.tables->config()).path = collection.path;
  }
  state_ties(collections, model);
  return complete_model(std::move(model));
}

CollectionModule::CollectionModule(ModuleKind kind, std::vector<TableConfig> tables,
                                   at::Device device)
    : Module("shardwright::" + std::string(name_of(kind))),
      tables_(std::make_shared<CollectionTables>(kind, std::move(tables), device)),
      lookup_(std::vector<FoundCollection>{{"", tables_}}, OutputSpec{}) {
  list_parameters();
  tables_->on_change([this] { list_parameters(); });
}

CollectionModule::~CollectionModule() { tables_->on_change(nullptr); }

// register_parameter() refuses dots, which a table's own name may hold. Nothing else minds them.
void CollectionModule::list_parameters() {
  parameters_.clear();
  for (auto& [key, tensor] : tables_->named_tensors("")) {
    parameters_.insert(std::move(key), std::move(tensor));
  }
}

void CollectionModule::require_float(std::string_view action) const {
  if (!is_quantized()) return;
  refuse(
      "{} needs float tables, but table {} is quantized; quantized tables are saved by "
      "save_quantized_checkpoint() and loaded by shard_quant_model()",
      action, in_quotes(table_configs().front().name));
}

void CollectionModule::set_index_remapping(std::string_view table, const at::Tensor& rows) {
  require_float("set_index_remapping()");
  std::vector<std::string_view> known;
  for (const TableConfig& config : table_configs()) {
    if (config.name == table) return tables_->set_index_remapping(known.size(), rows);
    known.emplace_back(config.name);
  }
  refuse("the collection has no table {}{}", in_quotes(table), did_you_mean(table, known));
}

void CollectionModule::to(torch::Dtype dtype, bool non_blocking) {
  for (const at::Tensor& tensor : parameters(false)) {
    if (tensor.is_floating_point()) tensor.set_data(tensor.to(dtype, non_blocking));
  }
}

void CollectionModule::to(torch::Device device, torch::Dtype dtype, bool non_blocking) {
  to(dtype, non_blocking);
  to(device, non_blocking);
}

void CollectionModule::save(torch::serialize::OutputArchive& archive) const {
  require_float("torch::save()");
  Module::save(archive);
}

void CollectionModule::load(torch::serialize::InputArchive& archive) {
  require_float("torch::load()");
  const ModuleConfig& module = tables_->config();
  for (size_t t = 0; t < module.tables.size(); ++t) {
    const std::string key = float_table_prefix({&module, &module.tables[t]}) + kRemappingSuffix;
    if (at::Tensor rows; archive.try_read(key, rows)) tables_->set_index_remapping(t, rows);
  }
  Module::load(archive);
}

// LibTorch's own does nothing, which would leave a cloned parent with untrained tables.
void CollectionModule::clone_(Module& /*other*/, const std::optional<at::Device>& /*device*/) {
  refuse("{} cannot be cloned; register the one collection in both modules", name());
}

void CollectionModule::pretty_print(std::ostream& stream) const {
  stream << name() << '(' << counted(std::ssize(table_configs()), "table") << ", ";
  if (const std::optional<QuantizedTables>& tables = tables_->quantized()) {
    stream << "quantized, on " << counted(tables->engine.topology().world_size, "rank") << ')';
  } else {
    stream << "float)";
  }
}

EmbeddingBagCollectionImpl::EmbeddingBagCollectionImpl(ModuleKind kind,
                                                       std::vector<TableConfig> tables,
                                                       at::Device device)
    : CollectionModule(kind, std::move(tables), device), no_samples_(empty_output(lookup())) {}

KeyedTensor EmbeddingBagCollectionImpl::forward(const KeyedJaggedTensor& features) const {
  return no_samples_.with_values(std::move(lookup().forward(features).matrices.front()));
}

KeyedTensor EmbeddingBagCollectionImpl::forward_into(const KeyedJaggedTensor& features,
                                                     const at::Tensor& buffer) const {
  lookup().forward_into(features, buffer);
  return no_samples_.with_values(buffer);
}

torch::OrderedDict<std::string, JaggedTensor> EmbeddingCollectionImpl::forward(
    const KeyedJaggedTensor& features) const {
  const GroupedOutputs outputs = lookup().forward(features);
  torch::OrderedDict<std::string, JaggedTensor> result("Output");
  result.reserve(outputs.matrices.size());
  for (size_t m = 0; m < outputs.matrices.size(); ++m) {
    result.insert(lookup().outputs()[m].name,
                  JaggedTensor(outputs.matrices[m], outputs.lengths[m]));
  }
  return result;
}

}  // namespace shardwright
