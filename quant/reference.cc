#include "shardwright/quant/reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <unordered_map>

#include <fmt/format.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/core/error.h"
#include "shardwright/core/half.h"
#include "shardwright/quant/cpu/instruction_sets.h"
#include "shardwright/quant/reference_ids.h"
#include "shardwright/quant/resident_columns.h"
#include "shardwright/quant/row_codec.h"

namespace shardwright {
namespace {

// A table's stored rows by id, each read once.
class RowCache {
 public:
  // `ids` are all that will be asked for.
  RowCache(const TableReader& reader, const TensorView& ids)
      : reader_(reader), table_(*reader.table().config) {
    if (!table_.id_map) return;
    std::vector<int64_t> raw(ids.rows());
    for (int64_t i = 0; i < ids.rows(); ++i) raw[i] = index_at(ids, i);
    mapped_ = reference_rows(reader, raw);
  }

  // Null if the id has no row.
  const std::byte* find(int64_t id) {
    if (table_.id_map) id = mapped_.at(id);
    if (id < 0 || id >= (reader_.has_remapping() ? table_.num_embeddings : table_.rows())) {
      return nullptr;
    }
    const auto [entry, is_new] = rows_.try_emplace(id);
    if (is_new) entry->second = read(id);
    return entry->second.get();
  }

 private:
  Memory read(int64_t id) const {
    const int64_t row =
        reader_.has_remapping() ? index_at(reader_.read_remapping(id, 1).view, 0) : id;
    if (row == kPrunedId) return nullptr;
    if (!reader_.is_float()) return reader_.read_rows(row, 1).memory;
    const Tensor floats = reader_.read_floats(row, 1);
    std::vector<float> values(table_.embedding_dim);
    for (int64_t c = 0; c < table_.embedding_dim; ++c) values[c] = float_at(floats.view, 0, c);
    Memory stored = host_device().allocate(row_bytes(table_.type(), table_.embedding_dim));
    if (!quantize_row(table_.type(), values, stored.get())) {
      refuse("{}: row {} cannot be quantized", reader_.table().label(), row);
    }
    return stored;
  }

  const TableReader& reader_;
  const TableConfig& table_;
  std::unordered_map<int64_t, int64_t> mapped_;
  std::unordered_map<int64_t, Memory> rows_;
};

struct Term {
  const std::byte* row;
  float weight;
};

// A weighted scale that underflows is off by up to 2^-150, which a code multiplies by up to 255.
constexpr double kUnderflowPerId = 0x1p-141;

// Appends one row of output.
void pool(const TableConfig& table, std::span<const Term> terms, std::vector<ReferenceValue>& out) {
  const bool fused = kernels_fuse_multiply_add();
  const size_t first = out.size();
  out.resize(first + table.embedding_dim);
  const std::span<ReferenceValue> row = std::span(out).subspan(first);
  float biases = 0;
  for (const Term& term : terms) {
    if (term.row == nullptr) continue;
    const RowScale header = read_scale(table.type(), term.row);
    const float scale = term.weight * header.scale;
    if (has_scale_and_bias(table.type())) biases += term.weight * header.bias;
    for (int64_t c = 0; c < table.embedding_dim; ++c) {
      const float code = read_code(table.type(), term.row, c);
      const double product = static_cast<double>(code) * header.scale;
      ReferenceValue& value = row[c];
      value.exact += term.weight * (product + header.bias);
      value.bound += std::abs(term.weight) * (std::abs(product) + std::abs(header.bias));
      value.in_order =
          fused ? std::fma(code, scale, value.in_order) : code * scale + value.in_order;
    }
  }
  const auto length = static_cast<double>(terms.size());
  const double divisor = table.pooling == Pooling::kMean ? std::max(length, 1.0) : 1;
  for (ReferenceValue& value : row) {
    value.exact /= divisor;
    value.bound *= std::max(1e-5, (length + 3) * 0x1p-24) / divisor;
    value.bound += length * kUnderflowPerId;
    value.in_order = (value.in_order + biases) / static_cast<float>(divisor);
  }
}

float round_to(ScalarType type, float value) {
  if (type == ScalarType::kFloat16) return fp16_to_float(float_to_fp16(value));
  return type == ScalarType::kBFloat16 ? bf16_to_float(float_to_bf16(value)) : value;
}

// Half the distance between neighbouring values of a 16-bit type near `value`.
double rounding_error(ScalarType type, double value) {
  if (type == ScalarType::kFloat16) return std::max(std::abs(value) * 0x1p-11, 0x1p-25);
  return type == ScalarType::kBFloat16 ? std::max(std::abs(value) * 0x1p-8, 0x1p-134) : 0;
}

bool has_shape_of(const ReferenceOutput& expected, const NamedOutput& actual) {
  if (actual.values.rows() != expected.rows() || actual.values.columns() != expected.dim)
    return false;
  std::vector<int64_t> lengths;
  for (int64_t b = 0; actual.lengths && b < actual.lengths->rows(); ++b) {
    lengths.push_back(index_at(*actual.lengths, b));
  }
  return lengths == expected.lengths;
}

}  // namespace

Reference::Reference(const Model& model, const WeightSource& source, const Batch& batch)
    : batch_(&batch),
      shape_(measure_batch(batch)),
      tables_(open_tables(model, source)),
      outputs_(list_outputs(model)) {
  require_samples(batch, shape_);
  for (size_t k = 0; k < batch.keys.size(); ++k) keys_.try_emplace(batch.keys[k], k);
}

ReferenceOutput Reference::compute(const ModelOutput& output) const {
  const TableReader& reader = tables_[output.table];
  const TableConfig& table = *reader.table().config;
  const std::string& feature = table.feature_names[output.feature];
  const size_t key = keys_.contains(feature) ? keys_.at(feature) : find_key(*batch_, feature);
  const KeyRange& range = shape_.keys[key];
  const std::vector<float> position_weights = reader.read_position_weights(output.feature);
  const ModuleConfig& module = *reader.table().module;
  const bool weighted = table.is_weighted && module.kind == ModuleKind::kPooled &&
                        (batch_->weights || !module.is_plain);
  if (weighted && !batch_->weights) refuse("{} needs weights", reader.table().label());

  const BagLengths lengths(*batch_);
  std::vector<int64_t> starts = {range.first_id};
  for (int64_t bag = 0; bag < range.bags; ++bag) {
    starts.push_back(starts.back() + lengths[range.first_bag + bag]);
  }

  ReferenceOutput result{output.full_name, output.dim};
  RowCache rows(reader, batch_->values.slice_rows(range.first_id, range.ids));
  for (int64_t sample = 0; sample < shape_.samples; ++sample) {
    const int64_t bag = bag_of_sample(*batch_, key, sample);
    std::vector<Term> terms;
    for (int64_t i = starts[bag]; i < starts[bag + 1]; ++i) {
      float weight = weighted ? float_at(*batch_->weights, i) : 1;
      if (!position_weights.empty()) weight = position_weights.at(terms.size());
      terms.push_back({rows.find(index_at(batch_->values, i)), weight});
    }
    if (output.is_sequence) {
      for (const Term& term : terms) pool(table, {&term, 1}, result.values);
      result.lengths.push_back(std::ssize(terms));
    } else {
      pool(table, terms, result.values);
    }
  }
  return result;
}

Comparison& Comparison::operator+=(const Comparison& other) {
  if (first_fault.empty() || (out_of_bound == 0 && other.out_of_bound > 0)) {
    first_fault = other.first_fault;
  }
  values += other.values;
  not_identical += other.not_identical;
  out_of_bound += other.out_of_bound;
  largest_error = std::max(largest_error, other.largest_error);
  return *this;
}

Comparison compare_output(const ReferenceOutput& expected, const NamedOutput& actual) {
  if (!has_shape_of(expected, actual)) {
    return {
        .not_identical = 1,
        .out_of_bound = 1,
        .first_fault = fmt::format("output {} is {}, or has the wrong lengths; expected [{}, {}]",
                                   in_quotes(expected.full_name), describe_tensor(actual.values),
                                   expected.rows(), expected.dim)};
  }
  const ScalarType type = actual.values.type;
  Comparison result{.values = std::ssize(expected.values)};
  for (int64_t i = 0; i < result.values; ++i) {
    const ReferenceValue& want = expected.values[i];
    const float got = float_at(actual.values, i / expected.dim, i % expected.dim);
    const float rounded = round_to(type, want.in_order);
    const bool identical = std::bit_cast<uint32_t>(got) == std::bit_cast<uint32_t>(rounded) ||
                           (std::isnan(got) && std::isnan(rounded));
    const double error = std::abs(got - want.exact);
    // An infinite weight, or a sum too large for fp16, rightly gives a result that is not finite.
    const bool within =
        std::isfinite(rounded)
            ? error <= want.bound + rounding_error(type, std::abs(want.exact) + want.bound)
            : identical;
    if (std::isfinite(error)) result.largest_error = std::max(result.largest_error, error);
    if (identical && within) continue;
    if (result.first_fault.empty() || (!within && result.out_of_bound == 0)) {
      result.first_fault = fmt::format("output {}, row {}, column {} is {}; the reference has {}",
                                       in_quotes(expected.full_name), i / expected.dim,
                                       i % expected.dim, got, rounded);
    }
    result.not_identical += identical ? 0 : 1;
    result.out_of_bound += within ? 0 : 1;
  }
  return result;
}

}  // namespace shardwright
