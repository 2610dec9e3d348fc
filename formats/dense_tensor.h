// Tensors of any type and rank, as a whole model takes and returns them.

#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardwright/core/batch.h"
#include "shardwright/formats/safetensors.h"

namespace shardwright {

// Contiguous, in host memory. Copies share it.
struct DenseTensor : TensorSpec {
  const std::byte* data = nullptr;
  std::shared_ptr<const void> owner;  // May be null, if the caller keeps the memory alive.

  // Views `values`, which must be as many as the shape has.
  template <typename T>
  static DenseTensor of(std::string name, const std::vector<T>& values,
                        std::vector<int64_t> shape) {
    DenseTensor tensor{TensorSpec::of(std::move(name), kScalarTypeOf<T>, std::move(shape))};
    tensor.size_bytes = std::ssize(values) * int64_t{sizeof(T)};
    tensor.data = reinterpret_cast<const std::byte*>(values.data());
    return tensor;
  }

  // Shares a contiguous tensor.
  static DenseTensor of(std::string name, const Tensor& tensor) {
    return {TensorSpec::of(std::move(name), tensor.view), tensor.view.data, tensor.memory};
  }

  std::span<const std::byte> bytes() const { return {data, static_cast<size_t>(size_bytes)}; }
  // Every element, whatever its type.
  std::vector<double> values() const;
};

// Null if there is none of that name.
const DenseTensor* find_tensor(std::span<const DenseTensor> tensors, std::string_view name);

DenseTensor read_dense_tensor(const SafetensorsFile& file, const std::string& name);

// As safetensors, with their names in order as the metadata "keys".
void write_dense_tensors(const std::filesystem::path& path, std::span<const DenseTensor> tensors);

// The arguments of a model's forward.
struct ModelInputs {
  std::optional<Batch> features;  // Its KeyedJaggedTensor, if it has one.
  std::vector<DenseTensor> tensors;
};

}  // namespace shardwright
