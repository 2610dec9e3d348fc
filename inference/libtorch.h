// LibTorch as it is found at run time, by way of the C functions that it keeps stable.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "shardwright/formats/dense_tensor.h"

namespace shardwright {

// Throws if the library, which is from dlopen(), lacks it.
void* find_symbol(void* library, const char* name);

template <typename Function>
void find_symbol(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(find_symbol(library, name));
}

// Any thread may call.
class LibTorch {
 public:
  // The one that the process has loaded, or else that in $SHARDWRIGHT_LIBTORCH, or else the first
  // on the loader's path. Throws ErrorKind::kUnavailable if there is none, or it is older than
  // that.
  static const LibTorch& at_least(const std::string& version);

  using Tensor = std::unique_ptr<void, int32_t (*)(void*)>;

  // `handle` may be null.
  Tensor own(void* handle) const { return {handle, delete_tensor_}; }
  // It shares the memory.
  Tensor wrap(const DenseTensor& tensor) const;
  DenseTensor copy(const Tensor& tensor, const std::string& name, const std::string& dtype) const;

 private:
  explicit LibTorch(const std::string& needed_version);

  std::string path_;
  std::pair<int, int> version_;
  int32_t cpu_ = 0;
  std::map<std::string, int32_t> dtypes_;  // By safetensors' words.
  int32_t (*delete_tensor_)(void*) = nullptr;
  int32_t (*from_blob_)(const void*, int64_t, const int64_t*, const int64_t*, int64_t, int32_t,
                        int32_t, int32_t, void**) = nullptr;
  int32_t (*get_dim_)(void*, int64_t*) = nullptr;
  int32_t (*get_dtype_)(void*, int32_t*) = nullptr;
  int32_t (*get_sizes_)(void*, int64_t**) = nullptr;
  int32_t (*get_strides_)(void*, int64_t**) = nullptr;
  int32_t (*get_data_)(void*, void**) = nullptr;
};

}  // namespace shardwright
