#include "shardwright/inference/libtorch.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <vector>

#include <fmt/format.h>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

constexpr const char* kLibrary = "libtorch.so";
constexpr const char* kVariable = "SHARDWRIGHT_LIBTORCH";

std::vector<int64_t> contiguous_strides(std::span<const int64_t> shape) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t d = shape.size(); d > 1; --d) strides[d - 2] = strides[d - 1] * shape[d - 1];
  return strides;
}

void check(int32_t status) {
  if (status != 0) fail(ErrorKind::kInternal, "LibTorch refused a tensor");
}

[[noreturn]] void refuse_libtorch(const std::string& needed, const std::string& why) {
  fail(ErrorKind::kUnavailable,
       "the package needs LibTorch {} or later, but {}; set {} to the folder of one, or of "
       "PyTorch's Python package",
       printable(needed), why, kVariable);
}

}  // namespace

void* find_symbol(void* library, const char* name) {
  if (void* const symbol = dlsym(library, name)) return symbol;
  fail(ErrorKind::kUnavailable, "cannot run the package: {}", dlerror());
}

LibTorch::LibTorch(const std::string& needed_version) {
  const char* const folder = std::getenv(kVariable);
  const std::filesystem::path wanted = folder != nullptr && *folder != 0
                                           ? std::filesystem::path(folder) / "lib" / kLibrary
                                           : kLibrary;
  void* library = dlopen(kLibrary, RTLD_LAZY | RTLD_NOLOAD);
  // PyTorch's wheels have a protobuf of their own, whose calls must not reach that of the program.
  const bool has_protobuf =
      dlsym(RTLD_DEFAULT, "_ZN6google8protobuf23ShutdownProtobufLibraryEv") != nullptr;
  if (library == nullptr)
    library = dlopen(wanted.c_str(), RTLD_LAZY | RTLD_LOCAL | (has_protobuf ? RTLD_DEEPBIND : 0));
  if (library == nullptr)
    refuse_libtorch(needed_version, "none was found (" + printable(dlerror()) + ")");

  void* const abi_version = dlsym(library, "aoti_torch_abi_version");
  if (abi_version == nullptr) refuse_libtorch(needed_version, "the one found is much older");
  const uint64_t version = reinterpret_cast<uint64_t (*)()>(abi_version)();
  version_ = {static_cast<int>(version >> 56), static_cast<int>(version >> 48 & 0xff)};
  if (Dl_info info; dladdr(abi_version, &info) != 0) path_ = info.dli_fname;

  const auto constant = [&](const std::string& name) {
    return reinterpret_cast<int32_t (*)()>(find_symbol(library, name.c_str()))();
  };
  cpu_ = constant("aoti_torch_device_type_cpu");
  for (const auto& [word, name] : std::map<std::string, std::string>{{"BOOL", "bool"},
                                                                     {"U8", "uint8"},
                                                                     {"I8", "int8"},
                                                                     {"I16", "int16"},
                                                                     {"I32", "int32"},
                                                                     {"I64", "int64"},
                                                                     {"F16", "float16"},
                                                                     {"BF16", "bfloat16"},
                                                                     {"F32", "float32"},
                                                                     {"F64", "float64"}}) {
    dtypes_[word] = constant("aoti_torch_dtype_" + name);
  }
  find_symbol(library, "aoti_torch_delete_tensor_object", delete_tensor_);
  find_symbol(library, "aoti_torch_create_tensor_from_blob", from_blob_);
  find_symbol(library, "aoti_torch_get_dim", get_dim_);
  find_symbol(library, "aoti_torch_get_dtype", get_dtype_);
  find_symbol(library, "aoti_torch_get_sizes", get_sizes_);
  find_symbol(library, "aoti_torch_get_strides", get_strides_);
  find_symbol(library, "aoti_torch_get_data_ptr", get_data_);
}

const LibTorch& LibTorch::at_least(const std::string& version) {
  static const LibTorch kFound(version);
  std::pair<int, int> needed;
  char dot = 0;
  if (!(std::istringstream(version) >> needed.first >> dot >> needed.second)) {
    refuse("the package's pytorch_version is {}, which is not a version", in_quotes(version));
  }
  if (kFound.version_ >= needed) return kFound;
  refuse_libtorch(version, fmt::format("{} is {}.{}", in_quotes(kFound.path_),
                                       kFound.version_.first, kFound.version_.second));
}

LibTorch::Tensor LibTorch::wrap(const DenseTensor& tensor) const {
  const auto dtype = dtypes_.find(tensor.dtype);
  if (dtype == dtypes_.end()) refuse("a package cannot take {}", tensor.describe());
  void* handle = nullptr;
  check(from_blob_(tensor.data, std::ssize(tensor.shape), tensor.shape.data(),
                   contiguous_strides(tensor.shape).data(), 0, dtype->second, cpu_, 0, &handle));
  return own(handle);
}

DenseTensor LibTorch::copy(const Tensor& tensor, const std::string& name,
                           const std::string& dtype) const {
  int64_t dims = 0;
  int32_t type = 0;
  int64_t* sizes = nullptr;
  int64_t* strides = nullptr;
  void* data = nullptr;
  check(get_dim_(tensor.get(), &dims) | get_dtype_(tensor.get(), &type) |
        get_sizes_(tensor.get(), &sizes) | get_strides_(tensor.get(), &strides) |
        get_data_(tensor.get(), &data));
  if (!dtypes_.contains(dtype) || dtypes_.at(dtype) != type) {
    refuse("output {} is not {}, as the package says", in_quotes(name), printable(dtype));
  }
  DenseTensor result{{name, dtype, {sizes, sizes + dims}, dtype_bits(dtype) / 8}};
  for (const int64_t size : result.shape) result.size_bytes *= size;
  const std::vector<int64_t> expected = contiguous_strides(result.shape);
  for (int64_t d = 0; d < dims && result.size_bytes > 0; ++d) {
    if (sizes[d] == 1 || strides[d] == expected[d]) continue;
    fail(ErrorKind::kInternal, "output {} is not contiguous", in_quotes(name));
  }
  const Memory memory = host_device().allocate(result.size_bytes);
  std::copy_n(static_cast<const std::byte*>(data), result.size_bytes, memory.get());
  result.data = memory.get();
  result.owner = memory;
  return result;
}

}  // namespace shardwright
