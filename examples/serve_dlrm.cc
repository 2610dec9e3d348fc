// Serves the DLRM that train_dlrm.py trained: its tables through Shardwright, and its dense half
// through TorchScript.
//
//   python examples/train_dlrm.py /tmp/dlrm
//   tools/bazel run //examples:serve_dlrm /tmp/dlrm

#include <cstdlib>
#include <exception>
#include <filesystem>
#include <iostream>

#include <ATen/ops/from_blob.h>
#include <torch/csrc/jit/serialization/import.h>

#include "shardwright/formats/batch_file.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/inference/shard.h"

namespace sw = shardwright;

namespace {

// Shares the memory of an fp32 matrix.
at::Tensor to_torch(const sw::Tensor& matrix) {
  return at::from_blob(
      matrix.view.data, matrix.view.sizes, matrix.view.strides, [memory = matrix.memory](void*) {},
      at::kFloat);
}

class Server {
 public:
  explicit Server(const std::filesystem::path& folder)
      : tables_(sw::shard_quant_model(folder / "model.safetensors", {.topology = {.world_size = 2}})
                    .model),
        dense_half_(torch::jit::load(folder / "dense.pt")) {}

  // May be called from many threads at once.
  at::Tensor logits(const at::Tensor& dense, const sw::Batch& features) {
    const c10::InferenceMode inference;
    const sw::Outputs pooled = tables_.forward(features);  // One matrix for each collection.
    return dense_half_.forward({dense, to_torch(pooled.matrices.front().values)}).toTensor();
  }

 private:
  sw::ShardedModel tables_;
  torch::jit::Module dense_half_;
};

bool run(const std::filesystem::path& folder) {
  Server server(folder);
  const sw::SafetensorsFile request(folder / "request.safetensors");
  const at::Tensor logits = server.logits(to_torch(request.read_tensor("dense")),
                                          sw::read_batch(folder / "features.safetensors"));
  const at::Tensor expected = to_torch(request.read_tensor("logits"));
  std::cout << "Logits from C++:\n" << logits.t() << "\nFrom TorchRec:\n" << expected.t() << '\n';
  return logits.sizes() == expected.sizes() && logits.allclose(expected, 1e-5, 1e-5);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: serve_dlrm FOLDER\n";
    return EXIT_FAILURE;
  }
  try {
    return run(argv[1]) ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
