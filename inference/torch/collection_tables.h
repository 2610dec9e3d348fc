// What lies behind a collection: its tables, in whichever form they have now. The module and every
// GroupedLookup over it share one of these, so that a change of form reaches them all. Programs do
// not need this header. It is implemented in collections.cc, to spare a compile of LibTorch.

#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwright/core/model.h"
#include "shardwright/sharding/sharded_model.h"

namespace torch::nn {
class Module;
}

namespace shardwright {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

struct FloatTable {
  at::Tensor weight;
  at::Tensor index_remapping;                // Undefined if ids are rows.
  std::vector<at::Tensor> position_weights;  // By feature; undefined for one that has none.
};

// One module of an engine, which other collections may share. A collection that is quantized but
// not sharded has an engine of one rank.
struct QuantizedTables {
  ShardedModel engine;
  size_t module = 0;  // In engine.model().
  ScalarType output_dtype = ScalarType::kFloat32;

  const ModuleConfig& config() const { return engine.model().modules[module]; }
};

// The engine that one GroupedLookup has selected for its outputs. Empty until it is first needed.
struct EngineSelection {
  std::mutex mutex;
  std::optional<ShardedModel> engine;
};

// Any number of threads may read it, or add a selection, while none changes it.
class CollectionTables {
 public:
  // Float tables with TorchRec's initial values.
  CollectionTables(ModuleKind kind, std::vector<TableConfig> tables, at::Device device);

  // Completed, with an empty path. Once the tables are quantized it states their types.
  const ModuleConfig& config() const { return config_; }

  // Exactly one of these two is empty.
  const std::vector<FloatTable>& floats() const { return floats_; }
  const std::optional<QuantizedTables>& quantized() const { return quantized_; }

  bool is_meta() const { return !floats_.empty() && floats_.front().weight.is_meta(); }

  // The float tensors, named as in the state_dict of a float TorchRec module at `path`.
  NamedTensors named_tensors(const std::string& path) const;

  // Checks the map, and keeps a copy.
  void set_index_remapping(size_t table, const at::Tensor& rows);

  // Lets go of the weights held so far, and has every selection do the same. It cannot fail.
  void replace(QuantizedTables tables);

  void add_selection(const std::shared_ptr<EngineSelection>& selection);

  // `listener` is called whenever named_tensors() has changed. It replaces the last one.
  void on_change(std::function<void()> listener) { listener_ = std::move(listener); }

 private:
  ModuleConfig config_;
  std::vector<FloatTable> floats_;
  std::optional<QuantizedTables> quantized_;
  std::function<void()> listener_;
  std::mutex selections_mutex_;
  std::vector<std::weak_ptr<EngineSelection>> selections_;
};

struct FoundCollection {
  std::string path;
  std::shared_ptr<CollectionTables> tables;
};

// The collections in a tree, the root included, depth first in the order of their registration. One
// that is registered twice is listed once, under its first path.
std::vector<FoundCollection> find_collections(const torch::nn::Module& root);

// Every parameter and buffer of a tree that is not a collection's, once under each of its names.
NamedTensors find_dense_tensors(const torch::nn::Module& root);

// A completed model with a module for each collection. Throws if there are none.
Model model_of(const std::vector<FoundCollection>& collections);

}  // namespace shardwright
