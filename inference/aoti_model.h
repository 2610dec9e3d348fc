// Runs a shared library that AOTInductor compiled. It links no LibTorch: that is found at run time,
// and called through its stable C functions.

#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "shardwright/formats/dense_tensor.h"
#include "shardwright/formats/package_json.h"

namespace shardwright {

// Those of a package that this CPU can run.
std::vector<std::string> package_instruction_sets();

class AotiModel {
 public:
  // Throws ErrorKind::kUnavailable if this host's CPU or LibTorch cannot run the package.
  AotiModel(const PackageManifest& manifest, std::string_view library);
  AotiModel(const AotiModel&) = delete;
  AotiModel& operator=(const AotiModel&) = delete;
  ~AotiModel();

  // The inputs have the types and shapes that it was compiled for. Any thread may call.
  std::vector<DenseTensor> run(std::span<const DenseTensor> inputs) const;

 private:
  struct Loaded;

  const std::vector<TensorSignature> outputs_;
  const std::unique_ptr<const Loaded> loaded_;
};

}  // namespace shardwright
