#include "shardwright/inference/aoti_model.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <string>
#include <thread>

#include "shardwright/core/error.h"
#include "shardwright/formats/file_descriptor.h"
#include "shardwright/inference/libtorch.h"

namespace shardwright {
namespace {

void require_runnable_here(const PackageManifest& manifest) {
  const std::string& set = manifest.instruction_set;
  if (manifest.device == "cpu" && std::ranges::count(package_instruction_sets(), set) > 0) return;
  fail(ErrorKind::kUnavailable,
       "{} was compiled for device {} and instruction_set {}, which this host cannot run; package "
       "the model again for this host",
       in_quotes(manifest.folder.native()), in_quotes(manifest.device), in_quotes(set));
}

// dlopen() answers a path that it has seen with the library that it loaded then, and descriptors
// are reused. So each load spells its path differently.
std::string unique_path(int descriptor) {
  static std::atomic<uint64_t> loads = 0;
  std::string path = "/proc/self/fd/";
  for (uint64_t bits = ++loads; bits != 0; bits >>= 1) path += (bits & 1) != 0 ? "./" : "//";
  return path + std::to_string(descriptor);
}

FileDescriptor copy_to_memory_file(std::string_view bytes) {
  FileDescriptor file(memfd_create(kPackageDenseFile, MFD_CLOEXEC));
  while (!bytes.empty()) {
    const ssize_t written = file.get() < 0 ? -1 : write(file.get(), bytes.data(), bytes.size());
    if (written < 0) {
      fail(ErrorKind::kUnavailable, "cannot load {}: {}", kPackageDenseFile, std::strerror(errno));
    }
    bytes.remove_prefix(written);
  }
  return file;
}

struct CloseLibrary {
  void operator()(void* library) const { dlclose(library); }
};

}  // namespace

std::vector<std::string> package_instruction_sets() {
  if (__builtin_cpu_supports("x86-64-v4")) return {"SSE2", "AVX2", "AVX3"};
  if (__builtin_cpu_supports("x86-64-v3")) return {"SSE2", "AVX2"};
  return {"SSE2"};
}

struct AotiModel::Loaded {
  Loaded(const PackageManifest& manifest, std::string_view bytes)
      : torch((require_runnable_here(manifest), LibTorch::at_least(manifest.pytorch_version))),
        file(copy_to_memory_file(bytes)),
        library(dlopen(unique_path(file.get()).c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (!library) {
      fail(ErrorKind::kUnavailable, "cannot load the code in {}: {}",
           in_quotes((manifest.folder / kPackageDenseFile).native()), dlerror());
    }
    int32_t (*create)(void**, size_t, const char*, const char*) = nullptr;
    int32_t (*count)(void*, size_t*) = nullptr;
    int32_t (*destroy)(void*) = nullptr;
    find_symbol(library.get(), "AOTInductorModelContainerCreateWithDevice", create);
    find_symbol(library.get(), "AOTInductorModelContainerDelete", destroy);
    find_symbol(library.get(), "AOTInductorModelContainerRun", run);
    last_error =
        reinterpret_cast<decltype(last_error)>(dlsym(library.get(), "AOTInductorGetLastError"));

    // Calls beyond that many wait for one another. They all share the weights.
    void* made = nullptr;
    if (create(&made, std::max(std::thread::hardware_concurrency(), 1U), "cpu", nullptr) != 0) {
      fail(ErrorKind::kUnavailable, "cannot start the code in {}{}", kPackageDenseFile, reason());
    }
    container = std::shared_ptr<void>(made, destroy);
    const auto require_count = [&](const char* function, size_t expected) {
      size_t actual = 0;
      find_symbol(library.get(), function, count);
      if (count(made, &actual) == 0 && actual == expected) return;
      refuse("{} does not list the inputs and outputs of {}", kPackageManifestFile,
             kPackageDenseFile);
    };
    require_count("AOTInductorModelContainerGetNumInputs",
                  manifest.inputs.size() + manifest.lookup_outputs.size());
    require_count("AOTInductorModelContainerGetNumOutputs", manifest.outputs.size());
  }

  std::string reason() const {
    const char* text = nullptr;
    if (last_error != nullptr) last_error(&text);
    return text == nullptr ? "" : ": " + printable(text);
  }

  const LibTorch& torch;
  const FileDescriptor file;
  const std::unique_ptr<void, CloseLibrary> library;
  std::shared_ptr<void> container;
  int32_t (*run)(void*, void**, size_t, void**, size_t, void*, void*) = nullptr;
  int32_t (*last_error)(const char**) = nullptr;  // Older libraries only print it.
};

AotiModel::AotiModel(const PackageManifest& manifest, std::string_view library)
    : outputs_(manifest.outputs), loaded_(std::make_unique<Loaded>(manifest, library)) {}

AotiModel::~AotiModel() = default;

std::vector<DenseTensor> AotiModel::run(std::span<const DenseTensor> inputs) const {
  const LibTorch& torch = loaded_->torch;
  std::vector<void*> handles(inputs.size() + outputs_.size());
  std::vector<LibTorch::Tensor> owned;
  owned.reserve(handles.size());
  for (const DenseTensor& input : inputs) owned.push_back(torch.wrap(input));
  // The call takes the inputs over.
  for (size_t i = 0; i < inputs.size(); ++i) handles[i] = owned[i].release();
  void** const results = handles.data() + inputs.size();
  const int32_t status = loaded_->run(loaded_->container.get(), handles.data(), inputs.size(),
                                      results, outputs_.size(), nullptr, nullptr);
  owned.clear();
  for (size_t i = 0; i < outputs_.size(); ++i) owned.push_back(torch.own(results[i]));
  if (status != 0) refuse("the dense layers failed on these inputs{}", loaded_->reason());

  std::vector<DenseTensor> outputs;
  outputs.reserve(owned.size());
  for (size_t i = 0; i < owned.size(); ++i) {
    outputs.push_back(torch.copy(owned[i], outputs_[i].name, outputs_[i].dtype));
  }
  return outputs;
}

}  // namespace shardwright
