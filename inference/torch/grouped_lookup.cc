#include "shardwright/inference/torch/grouped_lookup.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <string>
#include <utility>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/repeat_interleave.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/core/batch_shape.h"
#include "shardwright/core/error.h"
#include "shardwright/core/routing.h"
#include "shardwright/inference/torch/collection_tables.h"
#include "shardwright/inference/torch/current_stream.h"
#include "shardwright/inference/torch/tensor_bridge.h"

namespace shardwright {
namespace {

// One feature of one float table. The parameters are read where they lie, by LibTorch's operators,
// so the result follows every change to them, has a gradient, and costs no copy of the table.
struct FloatFeature {
  TableRef table;
  size_t feature;
  const FloatTable* tensors;

  const std::string& key() const { return table.config->feature_names[feature]; }
  bool needs_weights() const { return takes_batch_weights(*table.config, table.module->kind); }

  void check_table() const {
    const at::Tensor& weight = tensors->weight;
    if (!weight.is_cpu()) {
      refuse("{} is on device {}, but float tables are looked up on the cpu{}", table.label(),
             weight.device().str(),
             weight.is_meta() ? "; pass a checkpoint to shard_quant_model() first"
                              : "; quantize or shard it first");
    }
    if (!weight.sizes().equals({table.config->rows(), table.config->embedding_dim})) {
      refuse("{}: its weight has shape {}, but the config needs [{}, {}]", table.label(),
             c10::str(weight.sizes()), table.config->rows(), table.config->embedding_dim);
    }
  }

  // `bags` is a batch of this feature's key alone.
  void check_bags(const Batch& bags) const {
    if (needs_weights() && !bags.weights) {
      refuse("{} is weighted, but the batch has no weights", table.label());
    }
    const TableConfig& config = *table.config;
    const int64_t ids = tensors->index_remapping.defined() ? config.num_embeddings : config.rows();
    const int64_t positions = config.position_weight_count(feature);
    const KeyRange range = measure_batch(bags).keys.front();
    const char* noun = range.is_indexed ? "bag" : "sample";
    const BagLengths lengths(bags);
    for (int64_t bag = 0, i = 0; bag < range.bags; ++bag) {
      if (positions > 0 && lengths[bag] > positions) {
        refuse("feature {}, {} {}: it has {} ids, but {} has position weights for {} ({})",
               in_quotes(key()), noun, bag, lengths[bag], table.label(), positions,
               "max_feature_lengths");
      }
      for (const int64_t end = i + lengths[bag]; i < end; ++i) {
        const int64_t id = index_at(bags.values, i);
        if (id >= -1 && id < ids) continue;
        refuse("feature {}, {} {}: id {} is outside {}, whose ids are 0 to {}, or -1 for none",
               in_quotes(key()), noun, bag, id, table.label(), ids - 1);
      }
    }
  }

  // fp32 rows, one for each bag or, in a sequence, for each id; and the bags' lengths.
  JaggedTensor look_up(const KeyedJaggedTensor& bags) const {
    const at::Tensor lengths = bags.lengths().to(at::kLong, /*non_blocking=*/false, /*copy=*/true);
    at::Tensor rows = bags.values().to(at::kLong);
    if (const at::Tensor& map = tensors->index_remapping; map.defined()) {
      rows = map.index_select(0, rows.clamp_min(0)).masked_fill(rows.lt(0), -1);
    }
    const at::Tensor bag_of_id = at::repeat_interleave(lengths);
    at::Tensor terms = tensors->weight.index_select(0, rows.clamp_min(0)).to(at::kFloat);
    if (const at::Tensor& weights = tensors->position_weights[feature]; weights.defined()) {
      const at::Tensor positions =
          at::arange(rows.size(0), at::kLong).sub(bags.offsets().index_select(0, bag_of_id));
      terms = terms.mul(weights.index_select(0, positions).to(at::kFloat).unsqueeze(1));
    } else if (needs_weights()) {
      terms = terms.mul(bags.weights().unsqueeze(1));
    }
    terms = terms.masked_fill(rows.lt(0).unsqueeze(1), 0);
    if (table.config->pooling == Pooling::kNone) return {terms, lengths};
    const at::Tensor sums =
        terms.new_zeros({lengths.size(0), terms.size(1)}).index_add(0, bag_of_id, terms);
    const bool mean = table.config->pooling == Pooling::kMean;
    return {mean ? sums.div(lengths.clamp_min(1).unsqueeze(1)) : sums, lengths};
  }
};

// The deleter of memory that is a LibTorch tensor's.
struct HeldTensor {
  at::Tensor tensor;

  void operator()(std::byte* /*data*/) const {}
};

// Outputs on a GPU come from LibTorch's allocator, which knows about its streams and its graphs.
GpuCall on_current_stream(const ShardedModel& engine, const Batch& batch) {
  const DeviceId device = engine.output_device(batch);
  if (device.type == DeviceType::kCpu) return {};
  return {current_stream(device.index), [device](ScalarType type, int64_t rows, int64_t columns) {
            const at::Tensor tensor = at::empty(
                {rows, columns}, at::TensorOptions(torch_device(device)).dtype(torch_type(type)));
            const MutableTensorView view = view_buffer(tensor, "an output");
            return Tensor{view, Memory(view.data, HeldTensor{tensor})};
          }};
}

at::Tensor as_torch(const Tensor& output) {
  const HeldTensor* held = std::get_deleter<HeldTensor>(output.memory);
  if (held == nullptr) return wrap_tensor(output);
  return output.view.dims == 1 ? held->tensor.squeeze(1) : held->tensor;
}

size_t find_matrix(const OutputLayout& layout, std::string_view name) {
  const auto found = std::ranges::find(layout.matrices, name, &OutputMatrix::name);
  if (found != layout.matrices.end()) return found - layout.matrices.begin();
  std::vector<std::string_view> known;
  known.reserve(layout.matrices.size());
  for (const OutputMatrix& matrix : layout.matrices) known.emplace_back(matrix.name);
  refuse("there is no output group {}; the nearest is {}", in_quotes(name),
         in_quotes(nearest_word(name, known)));
}

}  // namespace

class GroupedLookup::State {
 public:
  State(std::vector<FoundCollection> collections, const OutputSpec& spec)
      : collections_(std::move(collections)),
        model_(model_of(collections_)),
        tables_(list_tables(model_)),
        dtype_(spec.dtype),
        layout_(std::make_shared<const OutputLayout>(
            lay_out_outputs(model_, spec, ScalarType::kFloat32))) {
    for (const FoundCollection& collection : collections_) {
      collection.tables->add_selection(selection_);
    }
  }

  const std::shared_ptr<const OutputLayout>& layout() const { return layout_; }

  // Empty while the tables are float.
  std::optional<ShardedModel> engine() const {
    const std::lock_guard lock(selection_->mutex);
    if (!selection_->engine) selection_->engine = select_engine();
    return selection_->engine;
  }

  GroupedOutputs forward_float(const Batch& batch) const {
    if (layout_->expand) require_samples(batch, measure_batch(batch));
    const std::vector<Batch> keys = split_keys(batch, std::vector<size_t>(batch.keys.size(), 1));
    GroupedOutputs outputs{.layout = layout_};
    for (const OutputMatrix& matrix : layout_->matrices) {
      std::vector<at::Tensor> columns;
      at::Tensor& lengths = outputs.lengths.emplace_back();
      for (const OutputSlot& slot : matrix.slots) {
        const FloatFeature feature = float_feature(layout_->outputs[slot.output]);
        const Batch& bags = keys[find_key(batch, feature.key())];
        if (std::ranges::count(batch.keys, feature.key()) > 1) {
          refuse("the batch has key {} twice", in_quotes(feature.key()));
        }
        feature.check_table();
        feature.check_bags(bags);
        const bool expand = layout_->expand && bags.inverse_indices;
        const JaggedTensor rows =
            feature.look_up(KeyedJaggedTensor(expand ? expand_batch(bags) : bags));
        if (matrix.is_sequence) lengths = rows.lengths();
        columns.push_back(rows.values());
        if (columns.back().size(0) == columns.front().size(0)) continue;
        refuse("output group {} is not expanded, so its keys need equally many bags, but {} has {}",
               in_quotes(matrix.name), in_quotes(feature.key()), columns.back().size(0));
      }
      outputs.matrices.push_back(at::cat(columns, 1).to(torch_type(layout_->dtype)));
    }
    return outputs;
  }

  std::atomic<int64_t> skipped_ids = 0;

 private:
  FloatFeature float_feature(const ModelOutput& output) const {
    const TableRef table = tables_[output.table];
    const std::vector<FloatTable>& floats = collections_[output.module].tables->floats();
    return {table, output.feature, &floats[table.config - table.module->tables.data()]};
  }

  // The engine knows the collections by their paths from the root that was sharded, which may not
  // be this lookup's root, so the groups are spelt anew.
  std::optional<ShardedModel> select_engine() const {
    const FoundCollection& first =
        collections_[layout_->outputs[layout_->matrices.front().slots.front().output].module];
    const auto engine_of = [](const FoundCollection& collection) {
      const std::optional<QuantizedTables>& tables = collection.tables->quantized();
      return tables ? &tables->engine.model() : nullptr;
    };
    OutputSpec spec{.expand = layout_->expand};
    for (const OutputMatrix& matrix : layout_->matrices) {
      OutputGroup& group = spec.groups.emplace_back(OutputGroup{matrix.name});
      for (const OutputSlot& slot : matrix.slots) {
        const ModelOutput& output = layout_->outputs[slot.output];
        const FoundCollection& collection = collections_[output.module];
        if (engine_of(collection) != engine_of(first)) {
          refuse(
              "collections {} and {} are looked up together, but were not quantized or sharded "
              "together; shard a module that holds both",
              in_quotes(first.path), in_quotes(collection.path));
        }
        if (const std::optional<QuantizedTables>& tables = collection.tables->quantized()) {
          group.outputs.push_back(tables->config().path + "/" + output.name);
        }
      }
    }
    const std::optional<QuantizedTables>& tables = first.tables->quantized();
    if (!tables) return std::nullopt;
    spec.dtype = dtype_.value_or(tables->output_dtype);
    return tables->engine.select(spec);
  }

  const std::vector<FoundCollection> collections_;
  const Model model_;
  const std::vector<TableRef> tables_;
  const std::optional<ScalarType> dtype_;
  const std::shared_ptr<const OutputLayout> layout_;  // Its dtype is that of float lookups.
  const std::shared_ptr<EngineSelection> selection_ = std::make_shared<EngineSelection>();
};

const at::Tensor& GroupedOutputs::operator[](std::string_view name) const {
  return matrices[find_matrix(*layout, name)];
}

JaggedTensor GroupedOutputs::sequence(std::string_view name) const {
  const size_t m = find_matrix(*layout, name);
  if (!lengths[m].defined()) refuse("output group {} is pooled, not a sequence", in_quotes(name));
  return {matrices[m], lengths[m]};
}

GroupedLookup::GroupedLookup(const torch::nn::Module& root, const OutputSpec& spec)
    : GroupedLookup(find_collections(root), spec) {}

GroupedLookup::GroupedLookup(std::vector<FoundCollection> collections, const OutputSpec& spec)
    : state_(std::make_shared<State>(std::move(collections), spec)) {}

GroupedOutputs GroupedLookup::forward(const KeyedJaggedTensor& features) const {
  const std::optional<ShardedModel> engine = state_->engine();
  if (!engine) return state_->forward_float(features.batch());
  const Outputs raw =
      engine->forward(features.batch(), on_current_stream(*engine, features.batch()));
  GroupedOutputs outputs{.skipped_ids = raw.skipped_ids, .layout = state_->layout()};
  for (const OutputTensor& matrix : raw.matrices) {
    outputs.matrices.push_back(as_torch(matrix.values));
    outputs.lengths.push_back(matrix.lengths ? as_torch(*matrix.lengths) : at::Tensor());
  }
  if (raw.skipped_ids > 0) state_->skipped_ids += raw.skipped_ids;
  return outputs;
}

int64_t GroupedLookup::forward_into(const KeyedJaggedTensor& features,
                                    at::TensorList buffers) const {
  const std::optional<ShardedModel> engine = state_->engine();
  std::vector<MutableTensorView> views;
  try {
    if (buffers.size() != matrices().size()) {
      refuse("{} given, but the lookup writes {}", counted(std::ssize(buffers), "output buffer"),
             matrices().size());
    }
    views.reserve(buffers.size());
    for (const at::Tensor& buffer : buffers)
      views.push_back(view_buffer(buffer, "an output buffer"));
  } catch (const Error&) {
    if (engine) engine->sit_out();  // The other ranks of a group are waiting for this turn.
    throw;
  }
  if (engine) {
    const int64_t skipped =
        engine->forward_into(features.batch(), views, on_current_stream(*engine, features.batch()));
    if (skipped > 0) state_->skipped_ids += skipped;
    return skipped;
  }
  const GroupedOutputs outputs = state_->forward_float(features.batch());
  for (size_t m = 0; m < buffers.size(); ++m) {
    const at::Tensor& matrix = outputs.matrices[m];
    if (buffers[m].sizes() != matrix.sizes() || buffers[m].dtype() != matrix.dtype()) {
      refuse("the buffer for output {} is {}, but must be {}", in_quotes(matrices()[m].name),
             describe_tensor(views[m]), describe_tensor(view_tensor(matrix, "the output")));
    }
    buffers[m].copy_(matrix.detach());
  }
  return 0;
}

const std::vector<OutputMatrix>& GroupedLookup::matrices() const {
  return state_->layout()->matrices;
}

const std::vector<ModelOutput>& GroupedLookup::outputs() const { return state_->layout()->outputs; }

int64_t GroupedLookup::skipped_ids() const { return state_->skipped_ids; }

}  // namespace shardwright
