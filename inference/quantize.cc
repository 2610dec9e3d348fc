#include "shardwright/inference/quantize.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <unordered_set>

#include "shardwright/core/footprint.h"
#include "shardwright/core/wrapped_names.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/inference/checkpoint.h"
#include "shardwright/inference/choose_types.h"
#include "shardwright/quant/checkpoint_names.h"
#include "shardwright/quant/id_index_builder.h"
#include "shardwright/quant/table_chunks.h"

namespace shardwright {
namespace {

// A range of each stored row's bytes, which goes to one tensor.
struct RowPart {
  std::string name;
  ScalarType type;
  int64_t first_byte;
  int64_t bytes;
  int64_t padded_bytes;
};

std::vector<RowPart> row_parts(TableRef table, bool split) {
  const std::string prefix = table_prefixes(table).front();
  const DataType type = table.config->type();
  const int64_t dim = table.config->embedding_dim;
  if (!split) {
    return {{prefix + kWeightSuffix, ScalarType::kUInt8, 0, row_bytes(type, dim),
             checkpoint_row_bytes(type, dim)}};
  }
  const int64_t codes = code_bytes(type, dim);
  std::vector<RowPart> parts = {
      {prefix + kWeightSuffix, ScalarType::kUInt8, header_bytes(type), codes, codes}};
  if (has_scale_and_bias(type)) {
    parts.push_back({prefix + kScaleSuffix, ScalarType::kFloat16, 0, 2, 2});
    parts.push_back({prefix + kBiasSuffix, ScalarType::kFloat16, 2, 2, 2});
  }
  return parts;
}

void write_part(const RowPart& part, const TensorView& rows, int64_t first_row,
                SafetensorsWriter& writer) {
  std::vector<std::byte> bytes(rows.rows() * part.padded_bytes);
  copy_elements(
      rows.slice_columns(part.first_byte, part.bytes),
      MutableTensorView::matrix(bytes.data(), ScalarType::kUInt8, rows.rows(), part.padded_bytes)
          .slice_columns(0, part.bytes));
  writer.write_at(part.name, first_row * part.padded_bytes, bytes);
}

std::string remapping_name(TableRef table) {
  return table_prefixes(table).front() + kRemappingSuffix;
}

// By name, since tables that share a feature share its position weights.
std::map<std::string, std::vector<float>> read_position_weights(
    std::span<const TableReader> readers) {
  std::map<std::string, std::vector<float>> weights;
  for (const TableReader& reader : readers) {
    const auto [module, config] = reader.table();
    for (size_t f = 0; f < config->max_feature_lengths.size(); ++f) {
      if (config->position_weight_count(f) == 0) continue;
      weights[position_weight_names(*module, config->feature_names[f]).front()] =
          reader.read_position_weights(f);
    }
  }
  return weights;
}

// A tensor that belongs to no table, and the name that it is written under.
struct OtherTensor {
  TensorSpec source;
  std::string name;
};

// Where the source's tables have other wrappers than the model's, so have its other tensors.
std::function<std::string(const std::string&)> renamer(std::span<const TableReader> readers) {
  const auto wrapped = std::ranges::find_if(readers, [](const TableReader& reader) {
    const std::string& stored = reader.tensor_names().front();
    return stored != reader.weight_name() &&
           without_wrappers(stored) == without_wrappers(reader.weight_name());
  });
  if (wrapped == readers.end()) return std::identity();
  const std::string wanted = without_wrappers(wrapped->weight_name(), Wrappers::kCertain);
  std::string prefix = without_wrappers(wrapped->tensor_names().front(), Wrappers::kCertain);
  prefix.resize(prefix.ends_with(wanted) ? prefix.size() - wanted.size() : 0);
  return [prefix](const std::string& name) {
    const std::string bare = without_wrappers(name, Wrappers::kCertain);
    return bare.substr(bare.starts_with(prefix) ? prefix.size() : 0);
  };
}

// TorchRec's kernel bookkeeping is dropped: it would be stale.
std::vector<OtherTensor> other_tensors(const std::vector<TensorSpec>& all, const Model& model,
                                       std::span<const TableReader> readers) {
  std::unordered_set<std::string> claimed;
  for (const TableReader& reader : readers) {
    claimed.insert(reader.tensor_names().begin(), reader.tensor_names().end());
  }
  std::unordered_set<std::string> bookkeeping;
  for (const ModuleConfig& module : model.modules) {
    bookkeeping.insert(without_wrappers(bookkeeping_prefix(module)));
  }
  const auto is_bookkeeping = [&](const std::string& name) {
    for (size_t dot = name.find('.'); dot != name.npos; dot = name.find('.', dot + 1)) {
      if (bookkeeping.contains(name.substr(0, dot + 1))) return true;
    }
    return false;
  };
  const auto rename = renamer(readers);
  std::vector<OtherTensor> others;
  for (const TensorSpec& tensor : all) {
    if (claimed.contains(tensor.name) || is_bookkeeping(without_wrappers(tensor.name))) continue;
    others.push_back({tensor, rename(tensor.name)});
  }
  return others;
}

class Quantizer {
 public:
  // `file` is `weights` if that is a file, else null.
  Quantizer(const Model& model, const WeightSource& weights, const SafetensorsFile* file,
            const QuantizeOptions& options)
      : file_(file), options_(options), executor_(make_thread_pool(options.threads)) {
    report_.model = options.max_error ? choose_data_types(model, weights, *options.max_error,
                                                          *executor_, options.progress)
                                      : complete_model(model);
    readers_ = open_tables(report_.model, weights);
    state_data_types(report_.model);
    for (const TableReader& reader : readers_) {
      parts_.push_back(row_parts(reader.table(), options.split));
    }
    position_weights_ = read_position_weights(readers_);
    others_ = other_tensors(file != nullptr ? file->tensors() : options.other_tensors,
                            report_.model, readers_);
    // Only a file's tensors can be written under another name.
    for (OtherTensor& other : others_)
      other.name = file != nullptr ? other.name : other.source.name;
    require_tied_weights_equal(report_.model, readers_, *executor_);
  }

  QuantizeReport write(const std::filesystem::path& output) && {
    Metadata metadata = file_ != nullptr ? file_->metadata() : Metadata{};
    for (const auto& [key, value] : options_.metadata) metadata[key] = value;
    metadata[kConfigMetadataKey] = format_config(report_.model, options_.topology);
    SafetensorsWriter writer(output, declare_tensors(), metadata,
                             SafetensorsWriter::Checksums::kStored);
    write_rows(writer);
    for (const TableReader& reader : readers_) {
      write_remapping(reader, writer);
      write_id_map(reader, writer);
    }
    for (const auto& [name, weights] : position_weights_) writer.append(name, view_of(weights));
    for (const OtherTensor& other : others_) {
      if (file_ != nullptr) {
        writer.copy_from(*file_, other.source.name, other.name);
      } else {
        options_.write_other(other.source, writer);
      }
    }
    if (options_.before_commit) options_.before_commit(report_);
    writer.commit();
    return std::move(report_);
  }

 private:
  std::vector<TensorSpec> declare_tensors() const {
    std::vector<TensorSpec> tensors;
    for (const OtherTensor& other : others_) tensors.emplace_back(other.source).name = other.name;
    for (size_t t = 0; t < readers_.size(); ++t) {
      const TableConfig& config = *readers_[t].table().config;
      for (const RowPart& part : parts_[t]) {
        tensors.push_back(TensorSpec::of(
            part.name, part.type, {config.rows(), part.padded_bytes / element_bytes(part.type)}));
      }
      const std::vector<std::string> names = id_map_tensor_names(readers_[t].table());
      for (size_t i = 0; i < names.size(); ++i) {
        if (const auto shape = readers_[t].id_map_shape(i))
          tensors.push_back(TensorSpec::of(names[i], ScalarType::kInt64, *shape));
      }
      if (!readers_[t].has_remapping()) continue;
      tensors.push_back(TensorSpec::of(remapping_name(readers_[t].table()), remapping_type(config),
                                       {config.num_embeddings}));
    }
    for (const auto& [name, weights] : position_weights_) {
      tensors.push_back(TensorSpec::of(name, ScalarType::kFloat32, {std::ssize(weights)}));
    }
    return tensors;
  }

  void write_rows(SafetensorsWriter& writer) {
    const TableChunks chunks(readers_);
    std::vector<QuantizationError> chunk_errors(chunks.size());
    chunks.for_each(*executor_, options_.progress, [&](const TableChunk& chunk) {
      const Tensor rows =
          readers_[chunk.table].read_rows(chunk.first_row, chunk.rows, &chunk_errors[chunk.number]);
      for (const RowPart& part : parts_[chunk.table]) {
        write_part(part, rows.view, chunk.first_row, writer);
      }
    });
    std::vector<QuantizationError> errors(readers_.size());
    for (int64_t c = 0; c < chunks.size(); ++c) errors[chunks[c].table] += chunk_errors[c];
    for (size_t t = 0; t < readers_.size(); ++t) {
      const int64_t rows = readers_[t].table().config->rows();
      QuantizedTable& table = report_.tables.emplace_back();
      table.source_bytes = rows * readers_[t].source_row_bytes();
      for (const RowPart& part : parts_[t]) table.written_bytes += rows * part.padded_bytes;
      if (readers_[t].is_float()) table.relative_rms_error = errors[t].relative_rms();
    }
  }

  static void write_remapping(const TableReader& reader, SafetensorsWriter& writer) {
    const int64_t ids = reader.has_remapping() ? reader.table().config->num_embeddings : 0;
    for (int64_t id = 0; id < ids; id += TableReader::kRemappingChunk) {
      const Tensor map =
          reader.read_remapping(id, std::min(TableReader::kRemappingChunk, ids - id));
      writer.append(remapping_name(reader.table()), map.view);
    }
  }

  static void write_id_map(const TableReader& reader, SafetensorsWriter& writer) {
    if (!reader.table().config->id_map) return;
    build_id_index(reader);  // A map that would not load is not written.
    const std::vector<std::string> names = id_map_tensor_names(reader.table());
    for (size_t i = 0; i < names.size(); ++i) {
      for (int64_t first = 0;; first += TableReader::kRemappingChunk) {
        const std::vector<int64_t> entries =
            reader.read_id_map(i, first, TableReader::kRemappingChunk);
        if (entries.empty()) break;
        writer.append(names[i], std::as_bytes(std::span(entries)));
      }
    }
  }

  const SafetensorsFile* file_;
  const QuantizeOptions& options_;
  const std::shared_ptr<Executor> executor_;
  QuantizeReport report_;
  std::vector<TableReader> readers_;
  std::vector<std::vector<RowPart>> parts_;  // By table.
  std::map<std::string, std::vector<float>> position_weights_;
  std::vector<OtherTensor> others_;
};

}  // namespace

QuantizeReport quantize_checkpoint(const Model& model, const WeightSource& weights,
                                   const std::filesystem::path& output,
                                   const QuantizeOptions& options) {
  return Quantizer(model, weights, nullptr, options).write(output);
}

QuantizeReport quantize_checkpoint(const Model& model, const SafetensorsFile& weights,
                                   const std::filesystem::path& output,
                                   const QuantizeOptions& options) {
  for (const std::filesystem::path& input : weights.paths()) require_different_files(output, input);
  return Quantizer(reconcile_with_checkpoint(model, weights), weights, &weights, options)
      .write(output);
}

}  // namespace shardwright
