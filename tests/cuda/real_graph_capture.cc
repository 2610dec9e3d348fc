#include <cuda_runtime_api.h>

#include <exception>
#include <memory>

#include "shardwright/core/error.h"
#include "shardwright/tests/cuda/graph_capture.h"

namespace shardwright::cuda {
namespace {

void require(cudaError_t status) {
  if (status != cudaSuccess) fail(ErrorKind::kInternal, "graph: {}", cudaGetErrorString(status));
}

}  // namespace

std::function<void()> capture_graph(Stream& stream, const std::function<void()>& body) {
  auto* const handle = static_cast<cudaStream_t>(stream.handle());
  require(cudaSetDevice(stream.gpu().id().index));
  require(cudaStreamBeginCapture(handle, cudaStreamCaptureModeGlobal));
  std::exception_ptr thrown;
  try {
    body();
  } catch (...) {
    thrown = std::current_exception();
  }
  cudaGraph_t recorded = nullptr;
  require(cudaStreamEndCapture(handle, &recorded));
  const std::shared_ptr<CUgraph_st> graph(recorded, cudaGraphDestroy);
  if (thrown) std::rethrow_exception(thrown);
  cudaGraphExec_t instance = nullptr;
  require(cudaGraphInstantiate(&instance, recorded, 0));
  return [handle, runnable = std::shared_ptr<CUgraphExec_st>(instance, cudaGraphExecDestroy)] {
    require(cudaGraphLaunch(runnable.get(), handle));
  };
}

}  // namespace shardwright::cuda
