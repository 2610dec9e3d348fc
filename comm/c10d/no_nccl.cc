#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "shardwright/comm/c10d/nccl.h"
#include "shardwright/core/error.h"

namespace shardwright {

bool has_nccl() { return false; }

c10::intrusive_ptr<c10d::Backend> make_nccl_backend(
    const c10::intrusive_ptr<c10d::Store>& /*store*/, const Rendezvous& /*rendezvous*/, int /*gpu*/,
    std::chrono::milliseconds /*timeout*/) {
  fail(ErrorKind::kUnavailable,
       "this build has no NCCL, because it was made without --config=cuda");
}

}  // namespace shardwright
