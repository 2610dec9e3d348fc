// The unsharded lookup as a plain scalar loop, straight from a checkpoint: the oracle for `verify`
// and the tests. It shares no arithmetic with the kernels, and holds only the rows that it reads.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "shardwright/core/batch.h"
#include "shardwright/core/batch_shape.h"
#include "shardwright/core/model_outputs.h"
#include "shardwright/core/weight_source.h"
#include "shardwright/quant/table_reader.h"

namespace shardwright {

struct ReferenceValue {
  double exact = 0;  // Summed in float64.
  // How far an fp32 result may be from `exact`: 1e-5 of the sum of |weight| * (|code * scale| +
  // |bias|). In a bag of n > 164 ids the roundings could exceed that, and it is (n + 3) * 2^-24.
  // Each id adds 2^-141 for underflow.
  double bound = 0;
  float in_order = 0;  // By the kernels' formula, so equal to their result bit for bit.
};

struct ReferenceOutput {
  std::string full_name;
  int64_t dim = 0;
  std::vector<ReferenceValue> values;  // Row-major.
  std::vector<int64_t> lengths;        // For a sequence, by sample.

  int64_t rows() const { return std::ssize(values) / dim; }
};

// The model, the source and the batch must outlive it. Ids out of range count as pruned.
class Reference {
 public:
  Reference(const Model& model, const WeightSource& source, const Batch& batch);

  const std::vector<ModelOutput>& outputs() const { return outputs_; }
  ReferenceOutput compute(const ModelOutput& output) const;

 private:
  const Batch* batch_;
  BatchShape shape_;
  std::unordered_map<std::string_view, size_t> keys_;
  std::vector<TableReader> tables_;
  std::vector<ModelOutput> outputs_;
};

struct Comparison {
  int64_t values = 0;
  int64_t not_identical = 0;  // Differ from `in_order`, rounded to the output's type.
  int64_t out_of_bound = 0;   // Also counts a wrong shape or wrong lengths.
  double largest_error = 0;   // From `exact`.
  std::string first_fault;    // In words; one that is out of bound comes before any other.

  Comparison& operator+=(const Comparison& other);
};

// The bound of a 16-bit output is widened by its own rounding.
Comparison compare_output(const ReferenceOutput& expected, const NamedOutput& actual);

}  // namespace shardwright
