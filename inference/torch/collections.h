// TorchRec's embedding collections, as LibTorch modules.
//
// A collection starts as float tables, which are its parameters, under TorchRec's state_dict names.
// The functions of module_tree.h replace them in place by quantized or sharded ones, so a parent's
// typed member keeps working. Names, order and rules of the lookup are the same in every form.
//
// Const methods may be called from many threads at once, with or without c10::InferenceMode, but
// not while another thread quantizes, shards, loads or otherwise changes the collection.

#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include "shardwright/core/model.h"
#include "shardwright/inference/torch/collection_tables.h"
#include "shardwright/inference/torch/grouped_lookup.h"
#include "shardwright/inference/torch/jagged_tensor.h"

namespace shardwright {

// What the three collections share.
class CollectionModule : public torch::nn::Module {
 public:
  CollectionModule(const CollectionModule&) = delete;
  CollectionModule& operator=(const CollectionModule&) = delete;
  ~CollectionModule() override;

  // With their defaults filled in. Once the tables are quantized, each states its data_type.
  const std::vector<TableConfig>& table_configs() const { return tables_->config().tables; }

  // True for a sharded collection too. It then has no parameters.
  bool is_quantized() const { return tables_->quantized().has_value(); }

  // Gives a pruned float table its map: for each id, a row or -1. Without one, ids are rows.
  void set_index_remapping(std::string_view table, const at::Tensor& rows);

  // In all of this module's calls so far, under BadIds::kSkip.
  int64_t skipped_ids() const { return lookup_.skipped_ids(); }

  // A dtype applies to float weights alone: maps from id to row and quantized tables keep theirs.
  using Module::to;
  void to(torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override;

  // torch::save() and torch::load() work on float tables, and refuse quantized ones.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  void pretty_print(std::ostream& stream) const override;

 protected:
  // On the meta device the tables take no memory; shard_quant_model() then needs a checkpoint.
  CollectionModule(ModuleKind kind, std::vector<TableConfig> tables, at::Device device);

  const GroupedLookup& lookup() const { return lookup_; }

 private:
  friend std::vector<FoundCollection> find_collections(const torch::nn::Module& root);

  void clone_(Module& other, const std::optional<at::Device>& device) override;
  void list_parameters();
  void require_float(std::string_view action) const;

  std::shared_ptr<CollectionTables> tables_;
  GroupedLookup lookup_;
};

// Pools each bag to one row, by its table's SUM or MEAN.
class EmbeddingBagCollectionImpl : public CollectionModule {
 public:
  explicit EmbeddingBagCollectionImpl(std::vector<TableConfig> tables, at::Device device = at::kCPU)
      : EmbeddingBagCollectionImpl(ModuleKind::kPooled, std::move(tables), device) {}

  // [samples, the sum of all dims], in table order and then feature order. A key is a feature's
  // name, or "feature@table" if several tables read the feature.
  KeyedTensor forward(const KeyedJaggedTensor& features) const;

  // Writes the same matrix to `buffer`, which may be a column slice of a larger one.
  KeyedTensor forward_into(const KeyedJaggedTensor& features, const at::Tensor& buffer) const;

 protected:
  EmbeddingBagCollectionImpl(ModuleKind kind, std::vector<TableConfig> tables, at::Device device);

 private:
  KeyedTensor no_samples_;  // Lends its keys to every output.
};
TORCH_MODULE(EmbeddingBagCollection);

// Weighs each id by its position in its bag, for the features that have max_feature_lengths.
class FeatureProcessedEmbeddingBagCollectionImpl : public EmbeddingBagCollectionImpl {
 public:
  explicit FeatureProcessedEmbeddingBagCollectionImpl(std::vector<TableConfig> tables,
                                                      at::Device device = at::kCPU)
      : EmbeddingBagCollectionImpl(ModuleKind::kPositionWeighted, std::move(tables), device) {}
};
TORCH_MODULE(FeatureProcessedEmbeddingBagCollection);

// Gives a row for each id, in the order of the input.
class EmbeddingCollectionImpl : public CollectionModule {
 public:
  explicit EmbeddingCollectionImpl(std::vector<TableConfig> tables, at::Device device = at::kCPU)
      : CollectionModule(ModuleKind::kSequence, std::move(tables), device) {}

  // Named and ordered as the keys of an EmbeddingBagCollection.
  torch::OrderedDict<std::string, JaggedTensor> forward(const KeyedJaggedTensor& features) const;
};
TORCH_MODULE(EmbeddingCollection);

}  // namespace shardwright
