// A package's package.json, and the check that its other files belong to it. docs/packages.md
// describes the format.

#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "shardwright/core/tensor_view.h"

namespace shardwright {

inline constexpr const char* kPackageManifestFile = "package.json";
inline constexpr const char* kPackageTablesFile = "model.safetensors";
inline constexpr const char* kPackageDenseFile = "dense.pt2";
inline constexpr const char* kPackageExampleFile = "example.safetensors";

// Whether it is a folder with any of those.
bool is_package(const std::filesystem::path& path);

// A size, or a name that stands for the same size wherever it appears.
using Dimension = std::variant<int64_t, std::string>;

struct TensorSignature {
  std::string name;
  std::string dtype;  // As in safetensors.
  std::vector<Dimension> shape;

  // "F32 [s0, 13]".
  std::string describe() const;
};

// One call of a collection, or of an nn.EmbeddingBag or nn.Embedding.
struct PackagedLookup {
  std::string module;
  ScalarType output_dtype = ScalarType::kFloat32;

  // For a plain module: the names of the inputs that it is called with, and its own settings.
  std::optional<std::string> input;
  std::optional<std::string> offsets;
  std::optional<std::string> per_sample_weights;
  bool include_last_offset = false;
  std::optional<int64_t> padding_idx;
};

struct PackageManifest {
  std::filesystem::path folder;
  std::string pytorch_version;
  std::string device;
  std::string instruction_set;

  std::vector<std::string> arguments;   // Of the model's forward.
  std::optional<std::string> features;  // The one that is a KeyedJaggedTensor.
  std::string output_structure;         // "tensor", "tuple", "list" or "dict".

  // The compiled model takes `inputs`, and then `lookup_outputs`.
  std::vector<TensorSignature> inputs;
  std::vector<PackagedLookup> lookups;
  std::vector<TensorSignature> lookup_outputs;
  std::vector<TensorSignature> outputs;
  std::map<std::string, std::pair<int64_t, int64_t>> ranges;  // The least and most of a named size.

  // By "<module path>/<table>": a tensor that shared its weight, and that no update can reach.
  std::map<std::string, std::string> fixed_ties;

  int64_t library_offset = 0;  // Of the shared library, in dense.pt2.
  int64_t library_bytes = 0;
  std::map<std::string, std::string> checksums;  // By file.

  // What the file's checksum covers. Throws, naming the file, if it is missing or does not match.
  std::string read_checked(const std::string& file) const;
};

PackageManifest read_package_manifest(const std::filesystem::path& folder);

// As the manifest stores it. For the tables it covers only the header, which has their checksums.
std::string package_file_checksum(const std::filesystem::path& path);

}  // namespace shardwright
