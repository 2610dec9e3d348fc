#include "shardwright/inference/torch/module_tree.h"

#include <algorithm>
#include <array>
#include <set>
#include <string_view>
#include <unordered_set>
#include <vector>

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include "shardwright/core/error.h"
#include "shardwright/core/wrapped_names.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/inference/memory_weights.h"
#include "shardwright/inference/torch/collection_tables.h"
#include "shardwright/inference/torch/renamed_weights.h"
#include "shardwright/inference/torch/tensor_bridge.h"
#include "shardwright/inference/torch/ties.h"
#include "shardwright/quant/table_reader.h"

namespace shardwright {
namespace {

using Collections = std::vector<FoundCollection>;

void add_float_weights(const FoundCollection& collection, RenamedWeights& weights) {
  if (collection.tables->is_meta()) {
    refuse(
        "collection {} is on the meta device, so it has no weights; pass a checkpoint to "
        "shard_quant_model()",
        in_quotes(collection.path));
  }
  const auto source = std::make_shared<MemoryWeights>();
  for (const auto& [name, tensor] : collection.tables->named_tensors(collection.path)) {
    const TensorView view = view_tensor(tensor, "parameter " + in_quotes(name));
    source->add(name, view, owner_of(tensor));
    weights.add(name, source, name);
  }
}

// The engine names them by the path that the collection had when it was last sharded.
void add_quantized_weights(const FoundCollection& collection, RenamedWeights& weights) {
  const QuantizedTables& tables = *collection.tables->quantized();
  const ModuleConfig& module = tables.config();
  const std::shared_ptr<const WeightSource> source = tables.engine.weights();
  const size_t old_prefix_size = module.path.empty() ? 0 : module.path.size() + 1;
  const std::string prefix = collection.path.empty() ? "" : collection.path + ".";
  for (const TableConfig& table : module.tables) {
    const TableReader reader(*source, {&module, &table});
    for (const std::string& name : reader.tensor_names()) {
      weights.add(prefix + name.substr(old_prefix_size), source, name);
    }
  }
}

RenamedWeights weights_of(const Collections& collections) {
  RenamedWeights weights;
  for (const FoundCollection& collection : collections) {
    (collection.tables->quantized() ? add_quantized_weights : add_float_weights)(collection,
                                                                                 weights);
  }
  return weights;
}

DeviceId device_of(const CollectionTables& tables) {
  if (tables.quantized()) return tables.quantized()->engine.output_device({});
  const at::Tensor& weight = tables.floats().front().weight;
  return weight.is_cuda() ? DeviceId{DeviceType::kCuda, static_cast<int>(weight.get_device())}
                          : DeviceId{};
}

void assign_types(const Collections& collections, const QuantizeModelOptions& options,
                  Model& model) {
  const std::map<std::string, DataType>& per_table = options.per_table_weight_dtype;
  std::set<std::string> names;
  for (size_t m = 0; m < collections.size(); ++m) {
    ModuleConfig& module = model.modules[m];
    for (TableConfig& table : module.tables) {
      DataType type = options.quantization_dtype.value_or(table.type());
      for (const std::string& name : {table.name, module.path + "/" + table.name}) {
        names.insert(name);
        if (const auto found = per_table.find(name); found != per_table.end()) type = found->second;
      }
      if (collections[m].tables->quantized() && type != table.type()) {
        refuse("{} is {} already, so it cannot become {}; start from its float weights",
               TableRef{&module, &table}.label(), table.type(), type);
      }
      table.data_type = type;
    }
  }
  for (const auto& [name, type] : per_table) {
    if (names.contains(name)) continue;
    const std::vector<std::string_view> known(names.begin(), names.end());
    refuse("per_table_weight_dtype names {}, but there is no such table; the nearest is {}",
           in_quotes(name), in_quotes(nearest_word(name, known)));
  }
}

// Shards by load(model), which returns a ShardResult, and only then changes the collections.
template <typename Load>
ShardingPlan shard_with(const Collections& collections, int64_t batch_size, const Load& load) {
  Model model = model_of(collections);
  model.batch_size = batch_size;
  ShardResult result = load(model);
  const ScalarType asked = result.model.topology().output_dtype;
  for (size_t m = 0; m < collections.size(); ++m) {
    CollectionTables& tables = *collections[m].tables;
    const bool keep = asked == ScalarType::kFloat32 && tables.quantized();
    tables.replace({result.model, m, keep ? tables.quantized()->output_dtype : asked});
  }
  return std::move(result.plan);
}

at::Tensor read_dense_tensor(const SafetensorsFile& file, const std::string& name,
                             const at::Tensor& target) {
  using Entry = std::pair<std::string_view, at::ScalarType>;
  static constexpr std::array<Entry, 10> kTypes = {
      Entry{"F64", at::kDouble}, {"F32", at::kFloat}, {"F16", at::kHalf},  {"BF16", at::kBFloat16},
      {"I64", at::kLong},        {"I32", at::kInt},   {"I16", at::kShort}, {"I8", at::kChar},
      {"U8", at::kByte},         {"BOOL", at::kBool}};
  const TensorSpec& spec = file.spec(name);
  if (target.is_meta()) {
    refuse("{} is on the meta device, where only collections may be", in_quotes(name));
  }
  const auto* type = std::ranges::find(kTypes, std::string_view(spec.dtype), &Entry::first);
  if (type == kTypes.end() || !target.sizes().equals(spec.shape) ||
      at::isFloatingType(type->second) != target.is_floating_point()) {
    refuse("tensor {} of {} is {}, but the module has {} {}", in_quotes(name),
           printable(file.origin()), spec.describe(), c10::toString(target.scalar_type()),
           c10::str(target.sizes()));
  }
  at::Tensor stored = at::empty(spec.shape, type->second);
  file.read_bytes(name, 0, {static_cast<std::byte*>(stored.mutable_data_ptr()), stored.nbytes()});
  return stored;
}

// What load_checkpoint() is about to do. All but the tables' rows is read ahead, and so checked.
class PendingLoad {
 public:
  // A tensor that has several names may be stored under any one of them.
  void add_dense_tensors(const SafetensorsFile& file, const NamedTensors& tensors) {
    std::vector<std::string> wanted;
    for (const auto& [name, tensor] : tensors) wanted.push_back(name);
    const auto stored = match_wrapped_names(wanted, file.names());
    std::unordered_set<const void*> done;
    for (const bool required : {false, true}) {
      for (const auto& [own, tensor] : tensors) {
        const std::string& name = stored.contains(own) ? stored.at(own) : own;
        if ((required || file.find(name)) && done.insert(tensor.unsafeGetTensorImpl()).second) {
          copies_.emplace_back(tensor, read_dense_tensor(file, name, tensor));
        }
      }
    }
  }

  void add_table(TableReader reader, CollectionTables& collection, size_t index) {
    const TableConfig& config = *reader.table().config;
    const FloatTable& table = collection.floats()[index];
    if (!reader.is_float()) {
      refuse(
          "{} is float, but quantized in the checkpoint; pass the checkpoint to "
          "shard_quant_model() first, or build the collection on the meta device",
          reader.table().label());
    }
    if (table.index_remapping.defined() && !reader.has_remapping()) {
      refuse("{} has an index_remapping, but the checkpoint has none", reader.table().label());
    }
    for (size_t f = 0; f < table.position_weights.size(); ++f) {
      if (!table.position_weights[f].defined()) continue;
      const std::vector<float> weights = reader.read_position_weights(f);
      copies_.emplace_back(table.position_weights[f],
                           wrap_tensor(contiguous_copy(view_of(weights))));
    }
    at::Tensor map;
    if (reader.has_remapping()) map = wrap_tensor(reader.read_remapping(0, config.num_embeddings));
    tables_.push_back({std::move(reader), &collection, index, std::move(map)});
  }

  void apply() const {
    constexpr int64_t kChunkBytes = int64_t{4} << 20;
    const c10::NoGradGuard no_grad;
    for (const auto& [target, stored] : copies_) target.copy_(stored);
    for (const Table& table : tables_) {
      const at::Tensor& weight = table.collection->floats()[table.index].weight;
      const int64_t rows = table.reader.table().config->rows();
      const int64_t step = kChunkBytes / table.reader.source_row_bytes();
      for (int64_t row = 0; row < rows; row += step) {
        const int64_t count = std::min(step, rows - row);
        weight.narrow(0, row, count).copy_(wrap_tensor(table.reader.read_floats(row, count)));
      }
      if (table.map.defined()) table.collection->set_index_remapping(table.index, table.map);
    }
  }

 private:
  struct Table {
    TableReader reader;
    CollectionTables* collection;
    size_t index;
    at::Tensor map;
  };

  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;  // To, and from.
  std::vector<Table> tables_;
};

}  // namespace

void quantize_inference_model(torch::nn::Module& root, const QuantizeModelOptions& options) {
  const Collections collections = find_collections(root);
  Model model = model_of(collections);
  assign_types(collections, options, model);
  untie_other_types(model);
  warn_of_dense_ties(collections, find_dense_tensors(root));
  ShardingPlan on_one_rank;
  for (ModuleConfig& module : model.modules) {
    for (TableConfig& table : module.tables) {
      table.constraints = {};  // They are for sharding, and the collection keeps them until then.
      on_one_rank.tables.push_back({module.path, table.name, ShardingType::kTableWise, {0}});
    }
  }
  RuntimeOptions runtime = with_checkpoint_reader(options.runtime);
  runtime.group = {};  // Each process quantizes its own tree.
  const DeviceId device = device_of(*collections.front().tables);
  if (runtime.gpu.indices.empty()) runtime.gpu.indices = {device.index};
  const ShardedModel engine = ShardedModel::load(
      std::move(model), {.compute_device = device.type, .output_dtype = options.output_dtype},
      on_one_rank, weights_of(collections), runtime);
  for (size_t m = 0; m < collections.size(); ++m) {
    collections[m].tables->replace({engine, m, options.output_dtype});
  }
}

ShardingPlan shard_quant_model(torch::nn::Module& root, const ShardOptions& options,
                               int64_t batch_size) {
  const Collections collections = find_collections(root);
  warn_of_dense_ties(collections, find_dense_tensors(root));
  return shard_with(collections, batch_size, [&](const Model& model) {
    if (!options.runtime.group.reads_weights())
      return shard_quant_model(model, no_weights(), options);
    return shard_quant_model(model, weights_of(collections), options);
  });
}

ShardingPlan shard_quant_model(torch::nn::Module& root, const std::filesystem::path& checkpoint,
                               const ShardOptions& options, int64_t batch_size) {
  const Collections collections = find_collections(root);
  warn_of_dense_ties(collections, find_dense_tensors(root));
  return shard_with(collections, batch_size, [&](const Model& model) {
    return shard_quant_model(model, checkpoint, options);
  });
}

ShardedModel engine_of(const torch::nn::Module& root) {
  const Collections collections = find_collections(root);
  if (collections.empty()) refuse("the module has no embedding collections");
  const FoundCollection& first = collections.front();
  if (!first.tables->quantized()) refuse("collection {} is not sharded", in_quotes(first.path));
  for (const FoundCollection& other : collections) {
    const std::optional<QuantizedTables>& tables = other.tables->quantized();
    if (!tables || &tables->engine.model() == &first.tables->quantized()->engine.model()) continue;
    refuse("collections {} and {} were not sharded together; pass one of them, or shard them anew",
           in_quotes(first.path), in_quotes(other.path));
  }
  return first.tables->quantized()->engine;
}

ChangeReport update_rows(const torch::nn::Module& root, std::string_view table,
                         const at::Tensor& ids, const at::Tensor& rows) {
  return engine_of(root).update_rows(table, view_tensor(ids, "ids"), view_tensor(rows, "rows"));
}

Model model_of(const torch::nn::Module& root) { return model_of(find_collections(root)); }

void load_checkpoint(torch::nn::Module& root, const std::filesystem::path& checkpoint) {
  const SafetensorsFile file(checkpoint);
  Collections collections = find_collections(root);
  std::erase_if(collections, [](const FoundCollection& collection) {
    return collection.tables->quantized() || collection.tables->is_meta();
  });
  const Model model = collections.empty() ? Model() : model_of(collections);
  const auto weights = std::make_shared<const AliasedWeights>(file, model);
  PendingLoad pending;
  pending.add_dense_tensors(file, find_dense_tensors(root));
  for (size_t m = 0; m < collections.size(); ++m) {
    const ModuleConfig& module = model.modules[m];
    for (size_t t = 0; t < module.tables.size(); ++t) {
      pending.add_table(TableReader(weights, {&module, &module.tables[t]}), *collections[m].tables,
                        t);
    }
  }
  pending.apply();
}

QuantizeReport save_quantized_checkpoint(const torch::nn::Module& root,
                                         const std::filesystem::path& output,
                                         const QuantizeOptions& options) {
  const Collections collections = find_collections(root);
  return quantize_checkpoint(model_of(collections), weights_of(collections), output, options);
}

}  // namespace shardwright
