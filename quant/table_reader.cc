#include "shardwright/quant/table_reader.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string_view>

#include <fmt/ranges.h>

#include "shardwright/core/error.h"
#include "shardwright/core/footprint.h"
#include "shardwright/core/id_index.h"
#include "shardwright/quant/checkpoint_names.h"
#include "shardwright/quant/resident_columns.h"
#include "shardwright/quant/row_codec.h"
#include "shardwright/quant/tensors_in_files.h"

namespace shardwright {
namespace {

using Shape = std::vector<int64_t>;

// The first of `names` that the source has, else the first of them.
std::string first_present(const WeightSource& source, const std::vector<std::string>& names,
                          const char* suffix) {
  const auto found = std::ranges::find_if(
      names, [&](const std::string& name) { return source.find(name + suffix).has_value(); });
  return found == names.end() ? names.front() : *found;
}

// Whether a uint8 `weight` of this width could hold rows of `type`.
bool width_fits(DataType type, int64_t dim, int64_t width, bool has_scale_tensors) {
  if (has_scale_tensors) return has_scale_and_bias(type) && width == code_bytes(type, dim);
  return width == checkpoint_row_bytes(type, dim) ||
         (!has_scale_and_bias(type) && width == row_bytes(type, dim));
}

}  // namespace

TableReader::TableReader(const WeightSource& source, TableRef table)
    : source_(&source), table_(table) {
  find_tensors();
}

TableReader::TableReader(std::shared_ptr<const AliasedWeights> source, TableRef table)
    : aliased_(std::move(source)), source_(aliased_.get()), table_(table) {
  find_tensors();
}

std::string TableReader::weight_name() const { return prefix_ + kWeightSuffix; }

void TableReader::find_tensors() {
  prefix_ = first_present(*source_, table_prefixes(table_), kWeightSuffix);
  find_weight();
  find_remapping();
  find_id_map();
  find_position_weights();
}

TensorInfo TableReader::claim(const std::string& name) {
  std::optional<TensorInfo> info = source_->find(name);
  if (!info) {
    const std::vector<std::string> names = source_->names();
    const std::vector<std::string_view> known(names.begin(), names.end());
    refuse("{}: {} has no tensor {}{}", table_.label(), printable(source_->origin()),
           in_quotes(name),
           known.empty() ? "" : "; the nearest is " + in_quotes(nearest_word(name, known)));
  }
  tensor_names_.push_back(aliased_ ? aliased_->stored_name(name) : name);
  return *std::move(info);
}

void TableReader::refuse_tensor(const std::string& name, const std::string& expected) const {
  const TensorInfo info = *source_->find(name);
  refuse("{}: tensor {} of {} is {}, but {}", table_.label(), in_quotes(name),
         printable(source_->origin()), describe_tensor(info.type, info.shape), expected);
}

void TableReader::find_weight() {
  const TableConfig& config = *table_.config;
  const std::string name = prefix_ + kWeightSuffix;
  const TensorInfo weight = claim(name);
  if (weight.type != ScalarType::kUInt8) {
    // TorchRec's float table has a row for every id, and pruning keeps the first ones. Beside a
    // remapping that would be a guess: its rows may never have been moved to where the map leads.
    const bool is_unpruned = weight.shape == Shape{config.num_embeddings, config.embedding_dim} &&
                             !source_->find(prefix_ + kRemappingSuffix);
    if (!is_output_type(weight.type) ||
        (weight.shape != Shape{config.rows(), config.embedding_dim} && !is_unpruned)) {
      refuse_tensor(name, fmt::format("the config needs fp32, fp16 or bf16 [{}, {}]", config.rows(),
                                      config.embedding_dim));
    }
    source_row_bytes_ = config.embedding_dim * element_bytes(weight.type);
    return;
  }
  if (weight.shape.size() != 2 || weight.shape[0] != config.rows()) {
    refuse_tensor(name,
                  fmt::format("the config needs a matrix of {}", counted(config.rows(), "row")));
  }
  const bool split = source_->find(prefix_ + kScaleSuffix) || source_->find(prefix_ + kBiasSuffix);
  form_ = split ? Form::kSplit : Form::kWholeRows;
  check_quantized_width(weight.shape[1]);
  source_row_bytes_ = weight.shape[1];
  if (!split) return;
  for (const char* suffix : {kScaleSuffix, kBiasSuffix}) {
    const TensorInfo column = claim(prefix_ + suffix);
    if (column.type != ScalarType::kFloat16 || column.shape != Shape{config.rows(), 1}) {
      refuse_tensor(prefix_ + suffix, fmt::format("must be fp16 [{}, 1]", config.rows()));
    }
    source_row_bytes_ += element_bytes(column.type);
  }
}

void TableReader::check_quantized_width(int64_t width) const {
  const TableConfig& config = *table_.config;
  const int64_t dim = config.embedding_dim;
  const bool split = form_ == Form::kSplit;
  std::vector<DataType> possible;
  for (const DataType type : kDataTypes) {
    if (width_fits(type, dim, width, split)) possible.push_back(type);
  }
  const bool fits = width_fits(config.type(), dim, width, split);
  if (fits && (config.data_type || possible.size() == 1)) return;

  const std::string name = prefix_ + kWeightSuffix;
  if (!config.data_type && !possible.empty()) {
    refuse_tensor(name, fmt::format("at embedding_dim {} that could be {}; state the table's "
                                    "data_type in the config",
                                    dim, fmt::join(possible, " or ")));
  }
  if (split && !has_scale_and_bias(config.type())) {
    refuse_tensor(name, fmt::format("it has a scale and a bias beside it, which data_type {} lacks",
                                    config.type()));
  }
  refuse_tensor(name, fmt::format("{} {} rows of embedding_dim {} are {} bytes wide{}",
                                  split ? "split" : "unsplit", config.type(), dim,
                                  split ? code_bytes(config.type(), dim)
                                        : checkpoint_row_bytes(config.type(), dim),
                                  possible.empty() ? ""
                                                   : fmt::format("; data_type {} would fit",
                                                                 fmt::join(possible, " or "))));
}

void TableReader::find_remapping() {
  const std::string name = prefix_ + kRemappingSuffix;
  has_remapping_ = source_->find(name).has_value();
  if (!has_remapping_) return;
  const TableConfig& config = *table_.config;
  const TensorInfo map = claim(name);
  if (!config.num_embeddings_post_pruning) {
    refuse_tensor(name, "the config does not state num_embeddings_post_pruning");
  }
  if (!is_index_type(map.type) || map.shape != Shape{config.num_embeddings}) {
    refuse_tensor(name, fmt::format("the config needs int32 or int64 [{}]", config.num_embeddings));
  }
}

void TableReader::find_id_map() {
  const TableConfig& config = *table_.config;
  for (const std::string& name : id_map_tensor_names(table_)) {
    const IdMapConfig& map = *config.id_map;
    const bool is_count = map.kind == IdMapKind::kHashed && id_map_sizes_.size() == kHashedBuckets;
    const bool is_segments = id_map_sizes_.size() == kSortedSegments;
    int64_t& size = id_map_sizes_.emplace_back();
    if ((is_count || (is_segments && !map.use_saved_segments)) && !source_->find(name)) continue;
    const TensorInfo info = claim(name);
    const int64_t most = is_count      ? 1
                         : is_segments ? kMostSortedSegments + 1
                                       : config.rows() - map.first_row;
    const bool may_be_short = map.kind == IdMapKind::kKeys;
    size = info.shape.empty() ? -1 : info.shape[0];
    if (info.type != ScalarType::kInt64 ||
        (info.shape != Shape{size} && info.shape != Shape{size, 1}) || size > most ||
        (size < most && !may_be_short)) {
      refuse_tensor(name, fmt::format("the config needs {}{} int64 entries",
                                      may_be_short ? "at most " : "", most));
    }
  }
}

std::optional<Shape> TableReader::id_map_shape(size_t tensor) const {
  const std::optional<TensorInfo> info = source_->find(id_map_tensor_names(table_).at(tensor));
  return info ? std::optional(info->shape) : std::nullopt;
}

std::vector<int64_t> TableReader::read_id_map(size_t tensor, int64_t begin, int64_t count) const {
  count = std::min(count, id_map_sizes_.at(tensor) - begin);
  if (count <= 0) return {};
  const Tensor entries = read(id_map_tensor_names(table_)[tensor], begin, count);
  return {entries.view.as<int64_t>(), entries.view.as<int64_t>() + count};
}

void TableReader::find_position_weights() {
  const TableConfig& config = *table_.config;
  position_weight_names_.resize(config.feature_names.size());
  if (table_.module->kind != ModuleKind::kPositionWeighted) return;
  for (size_t f = 0; f < config.feature_names.size(); ++f) {
    const std::string name =
        first_present(*source_, position_weight_names(*table_.module, config.feature_names[f]), "");
    const int64_t count = config.position_weight_count(f);
    if (count == 0) {
      if (source_->find(name)) refuse_tensor(name, "max_feature_lengths gives that feature none");
      continue;
    }
    const TensorInfo weights = claim(name);
    if (!is_output_type(weights.type) || weights.shape != Shape{count}) {
      refuse_tensor(name, fmt::format("max_feature_lengths needs fp32, fp16 or bf16 [{}]", count));
    }
    position_weight_names_[f] = name;
  }
}

int64_t TableReader::weight_row_bytes() const {
  return source_row_bytes_ - (form_ == Form::kSplit ? header_bytes(table_.config->type()) : 0);
}

Tensor TableReader::read(const std::string& name, int64_t begin, int64_t count) const {
  const TensorInfo info = *source_->find(name);
  Tensor rows = info.shape.size() == 1 ? Tensor::vector(info.type, count)
                                       : Tensor::matrix(info.type, count, info.shape[1]);
  try {
    source_->read_rows(name, begin, count, rows.view.data);
  } catch (const Error& error) {
    fail(error.kind(), "{}: {}", table_.label(), error.what());
  }
  return rows;
}

Tensor TableReader::read_floats(int64_t begin, int64_t count) const {
  const std::optional<TensorView> whole = floats_in_memory();
  if (!whole || whole->device != DeviceId{} || !whole->rows_are_contiguous()) {
    return read(prefix_ + kWeightSuffix, begin, count);
  }
  const TensorView rows = whole->slice_rows(begin, count);
  return {{const_cast<std::byte*>(rows.data), rows.type, rows.dims, rows.sizes, rows.strides}};
}

std::optional<TensorView> TableReader::floats_in_memory() const {
  return is_float() ? source_->view_in_memory(prefix_ + kWeightSuffix) : std::nullopt;
}

void TableReader::refuse_float_row(const TensorView& values, int64_t row) const {
  float low = float_at(values, 0);
  float high = low;
  for (int64_t c = 0; c < values.rows(); ++c) {
    const float value = float_at(values, c);
    if (!std::isfinite(value)) {
      refuse("{}: row {} has {} in column {}; weights must be finite", table_.label(), row, value,
             c);
    }
    low = std::min(low, value);
    high = std::max(high, value);
  }
  const DataType type = table_.config->type();
  refuse(
      "{}: row {} spans {} to {}, so as {} its {} would overflow fp16, whose limit is 65504; "
      "clip the row, or use data_type FP32",
      table_.label(), row, low, high, type, has_scale_and_bias(type) ? "scale or bias" : "values");
}

void TableReader::quantize_into(int64_t begin, const MutableTensorView& out,
                                QuantizationError* error) const {
  const Tensor floats = read_floats(begin, out.rows());
  const TensorView values = floats.view;
  const int64_t bad = quantize_rows(table_.config->type(), values, out, error);
  if (bad >= 0) refuse_float_row(values.row(bad), begin + bad);
}

Tensor TableReader::read_rows(int64_t begin, int64_t count, QuantizationError* error) const {
  const DataType type = table_.config->type();
  const int64_t dim = table_.config->embedding_dim;
  Tensor rows = form_ == Form::kWholeRows
                    ? read(prefix_ + kWeightSuffix, begin, count)
                    : Tensor::matrix(ScalarType::kUInt8, count, row_bytes(type, dim));
  if (form_ == Form::kFloat) {
    quantize_into(begin, rows.view, error);
    return rows;
  }
  if (form_ == Form::kSplit) {
    const Tensor weight = read(prefix_ + kWeightSuffix, begin, count);
    const Tensor scales = read(prefix_ + kScaleSuffix, begin, count);
    const Tensor biases = read(prefix_ + kBiasSuffix, begin, count);
    for (int64_t r = 0; r < count; ++r) {
      std::memcpy(rows.view.at(r, 0), scales.view.at(r), 2);
      std::memcpy(rows.view.at(r, 2), biases.view.at(r), 2);
    }
    copy_elements(weight.view, rows.view.slice_columns(header_bytes(type), weight.view.columns()));
  }
  if (const int64_t bad = find_non_finite_row(type, rows.view, dim); bad >= 0) {
    refuse("{}: row {} of {} has NaN or infinity in its {}; read as {}, weights must be finite",
           table_.label(), begin + bad, printable(source_->origin()),
           has_scale_and_bias(type) ? "scale or bias" : "values", type);
  }
  return rows;
}

std::vector<TableReader::RowPart> TableReader::find_in_files(std::string_view purpose) const {
  const auto in_file = [&](const char* suffix) {
    std::optional<TensorInFile> tensor = source_->find_in_file(prefix_ + suffix);
    if (tensor && !is_float()) return *std::move(tensor);
    refuse(
        "{} cannot {}, because {} {}; write a checkpoint with `quantize` or `export`, and load "
        "that",
        table_.label(), purpose, printable(source_->origin()),
        tensor ? "has it in float" : "is not a file");
  };
  const DataType type = table_.config->type();
  const int64_t dim = table_.config->embedding_dim;
  if (form_ != Form::kSplit)
    return {{in_file(kWeightSuffix), source_row_bytes_, 0, row_bytes(type, dim)}};
  return {{in_file(kWeightSuffix), weight_row_bytes(), header_bytes(type), code_bytes(type, dim)},
          {in_file(kScaleSuffix), 2, 0, 2},
          {in_file(kBiasSuffix), 2, 2, 2}};
}

TableReader TableReader::detach(TableRef table) const {
  std::vector<std::string> names = {prefix_ + kWeightSuffix};
  if (form_ == Form::kSplit)
    names.insert(names.end(), {prefix_ + kScaleSuffix, prefix_ + kBiasSuffix});
  TableReader copy = *this;
  copy.aliased_.reset();
  copy.detached_ = std::make_shared<const TensorsInFiles>(*source_, names);
  copy.source_ = copy.detached_.get();
  copy.table_ = table;
  return copy;
}

Tensor TableReader::read_remapping(int64_t begin, int64_t count) const {
  const TableConfig& config = *table_.config;
  const Tensor stored = read(prefix_ + kRemappingSuffix, begin, count);
  Tensor map = Tensor::vector(remapping_type(config), count);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = index_at(stored.view, i);
    if (row < kPrunedId || row >= config.rows()) {
      refuse("{}: index_remapping sends id {} to row {}, but rows are 0 to {}, or -1 if pruned",
             table_.label(), begin + i, row, config.rows() - 1);
    }
    std::memcpy(map.view.at(i), &row, element_bytes(map.view.type));  // Little-endian narrowing.
  }
  return map;
}

std::vector<float> TableReader::read_position_weights(size_t feature) const {
  std::vector<float> weights(table_.config->position_weight_count(feature));
  if (weights.empty()) return weights;
  const Tensor stored = read(position_weight_names_[feature], 0, std::ssize(weights));
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    weights[i] = float_at(stored.view, i);
    if (std::isfinite(weights[i])) continue;
    refuse("{}: position weight {} of feature {} is {}; weights must be finite", table_.label(), i,
           in_quotes(table_.config->feature_names[feature]), weights[i]);
  }
  return weights;
}

std::vector<TableReader> open_tables(const Model& model, const WeightSource& source) {
  std::vector<TableReader> readers;
  const auto aliased = std::make_shared<const AliasedWeights>(source, model);
  for (const TableRef table : list_tables(model)) readers.emplace_back(aliased, table);
  return readers;
}

}  // namespace shardwright
