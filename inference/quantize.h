// Writes a quantized checkpoint in TorchRec's format, in bounded memory.

#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "shardwright/core/model.h"
#include "shardwright/core/progress.h"
#include "shardwright/core/topology.h"
#include "shardwright/core/weight_source.h"
#include "shardwright/formats/safetensors_header.h"

namespace shardwright {

class SafetensorsFile;
class SafetensorsWriter;

struct QuantizeReport;

struct QuantizeOptions {
  bool split = false;               // Scales and biases in tensors of their own.
  std::optional<double> max_error;  // Chooses the types, as choose_data_types() does.
  Topology topology;                // Stored with the model, as a default for the command line.
  int threads = 0;                  // 0 is one per CPU.
  ProgressCallback progress;

  // Tensors to store beside the tables, such as dense layers, when the weights are not a file. Any
  // that belong to a table are left out. `write_other` fills each of the rest.
  std::vector<TensorSpec> other_tensors;
  std::function<void(const TensorSpec&, SafetensorsWriter&)> write_other;
  Metadata metadata;  // To store too.

  // Called last, before the file appears. If it throws, an earlier file stays.
  std::function<void(const QuantizeReport&)> before_commit;
};

struct QuantizedTable {
  int64_t source_bytes = 0;
  int64_t written_bytes = 0;
  std::optional<double> relative_rms_error;  // Unset if the table was quantized already.
};

struct QuantizeReport {
  Model model;                         // As stored in the file's metadata, with every type stated.
  std::vector<QuantizedTable> tables;  // By table index.
};

// The file has checksums, appears whole or not at all, and its bytes do not depend on the threads.
// Tables that are quantized already are carried over as they are.
QuantizeReport quantize_checkpoint(const Model& model, const WeightSource& weights,
                                   const std::filesystem::path& output,
                                   const QuantizeOptions& options = {});

// From a file, its metadata and its other tensors, such as dense layers, are copied too.
QuantizeReport quantize_checkpoint(const Model& model, const SafetensorsFile& weights,
                                   const std::filesystem::path& output,
                                   const QuantizeOptions& options = {});

}  // namespace shardwright
