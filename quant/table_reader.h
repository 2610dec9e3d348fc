// Reads one table from a checkpoint in any of TorchRec's forms, a few rows at a time.

#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/model.h"
#include "shardwright/core/tensor_view.h"
#include "shardwright/core/weight_source.h"
#include "shardwright/quant/aliased_weights.h"
#include "shardwright/quant/cpu/quantize_rows.h"

namespace shardwright {

// The source and the model must outlive it. Every method may be called from several threads.
class TableReader {
 public:
  // Finds the table's tensors and checks their types and shapes against the config. Reads no data.
  TableReader(const WeightSource& source, TableRef table);
  // The same, where they may also have other names.
  TableReader(std::shared_ptr<const AliasedWeights> source, TableRef table);

  TableRef table() const { return table_; }
  bool is_float() const { return form_ == Form::kFloat; }
  // Of the table's rows in the source.
  int64_t source_row_bytes() const { return source_row_bytes_; }
  // The same without any scale and bias that have tensors of their own.
  int64_t weight_row_bytes() const;
  // The model's own name for its weight.
  std::string weight_name() const;
  // Every tensor of the source that belongs to the table, by the source's names. The weight is
  // first.
  const std::vector<std::string>& tensor_names() const { return tensor_names_; }

  // Rows of a float table on the host, in the source's type, each contiguous. If the source has
  // them so, they are not copied, and must not be written to.
  Tensor read_floats(int64_t begin, int64_t count) const;

  // A float table, if the source has it in memory.
  std::optional<TensorView> floats_in_memory() const;

  // uint8 stored rows of the table's type, at least row_bytes() wide. A float table is quantized,
  // which adds to `error` unless that is null. Throws at a row with NaN, infinity or an overflow.
  Tensor read_rows(int64_t begin, int64_t count, QuantizationError* error = nullptr) const;
  // The same for a float table, into the rows of `out`, which is on the host.
  void quantize_into(int64_t begin, const MutableTensorView& out,
                     QuantizationError* error = nullptr) const;

  // One of the tensors over which a quantized table's rows are spread.
  struct RowPart {
    TensorInFile tensor;
    int64_t stride_bytes = 0;  // In the tensor.
    int64_t offset_bytes = 0;  // In a stored row.
    int64_t bytes = 0;
  };
  // The weight is first. Throws unless the table is quantized and lies in files. `purpose`
  // completes "the table cannot ...".
  std::vector<RowPart> find_in_files(std::string_view purpose) const;
  // For such a table: a copy whose read_rows() needs neither the source nor the model. `table`
  // is the same table in a model that will outlive the copy.
  TableReader detach(TableRef table) const;

  // Read a remapping this many entries at a time.
  static constexpr int64_t kRemappingChunk = 65'536;
  bool has_remapping() const { return has_remapping_; }
  // Entries of the map from id to row, checked, as remapping_type().
  Tensor read_remapping(int64_t begin, int64_t count) const;

  // The entries that the table's id map has stored.
  int64_t id_map_size() const { return id_map_sizes_.empty() ? 0 : id_map_sizes_.front(); }
  // Of one of id_map_tensor_names(). Unset for an optional one that the source lacks.
  std::optional<std::vector<int64_t>> id_map_shape(size_t tensor) const;
  // Up to `count` entries of such a tensor.
  std::vector<int64_t> read_id_map(size_t tensor, int64_t begin = 0,
                                   int64_t count = kUnlimited) const;

  // Empty if the feature has none.
  std::vector<float> read_position_weights(size_t feature) const;

 private:
  enum class Form { kFloat, kWholeRows, kSplit };

  void find_tensors();
  void find_weight();
  void check_quantized_width(int64_t width) const;
  void find_remapping();
  void find_id_map();
  void find_position_weights();
  // Records the tensor as the table's. Throws if the source lacks it.
  TensorInfo claim(const std::string& name);
  [[noreturn]] void refuse_tensor(const std::string& name, const std::string& expected) const;
  [[noreturn]] void refuse_float_row(const TensorView& values, int64_t row) const;
  Tensor read(const std::string& name, int64_t begin, int64_t count) const;

  std::shared_ptr<const AliasedWeights> aliased_;  // May be null.
  std::shared_ptr<const WeightSource> detached_;   // Likewise.
  const WeightSource* source_;
  TableRef table_;
  std::string prefix_;
  Form form_ = Form::kFloat;
  int64_t source_row_bytes_ = 0;
  bool has_remapping_ = false;
  std::vector<int64_t> id_map_sizes_;               // Beside id_map_tensor_names().
  std::vector<std::string> position_weight_names_;  // By feature; empty for one without.
  std::vector<std::string> tensor_names_;
};

// One for each table of the model, by table index.
std::vector<TableReader> open_tables(const Model& model, const WeightSource& source);

}  // namespace shardwright
