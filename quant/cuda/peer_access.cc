#include "shardwright/quant/cuda/peer_access.h"

#include <numeric>
#include <vector>

#include "shardwright/core/error.h"
#include "shardwright/quant/cuda/transfer.h"

namespace shardwright::cuda {
namespace {

constexpr int64_t kPatternWords = 1024;
constexpr int64_t kPatternBytes = kPatternWords * sizeof(uint64_t);

struct End {
  explicit End(Gpu& gpu) : stream(gpu.new_stream()), memory(gpu.allocate(kPatternBytes)) {}

  Address address() const { return {stream->gpu().id().index, memory.get()}; }

  std::shared_ptr<Stream> stream;
  Memory memory;
};

// No two patterns have a word in common, so what an earlier one left cannot pass for this one.
void send_pattern(const End& from, const End& to, Stream& copier, uint64_t& next_word) {
  std::vector<uint64_t> pattern(kPatternWords);
  std::iota(pattern.begin(), pattern.end(), next_word);
  next_word += kPatternWords;
  from.stream->upload(from.memory.get(), std::as_bytes(std::span(pattern)).data(), kPatternBytes);
  from.stream->synchronize();
  copier.copy(to.address(), from.address(), kPatternBytes);
  copier.synchronize();
  const auto* arrived = reinterpret_cast<const uint64_t*>(to.memory.get());
  if (download(arrived, kPatternWords, *to.stream) == pattern) return;
  fail(ErrorKind::kUnavailable,
       "a copy from cuda:{} to cuda:{} reported success, but did not arrive; check the host's "
       "IOMMU and PCIe ACS settings, or run one process for each GPU",
       from.address().gpu, to.address().gpu);
}

}  // namespace

void connect_peers(std::span<Gpu* const> gpus) {
  if (gpus.size() < 2) return;
  std::vector<End> ends;
  for (Gpu* gpu : gpus) {
    for (Gpu* peer : gpus) {
      if (peer != gpu) gpu->enable_peer_access(*peer);
    }
    ends.emplace_back(*gpu);
  }
  uint64_t next_word = 0x5357'0000'0000'0001;
  for (const End& from : ends) {
    for (const End& to : ends) {
      if (&from == &to) continue;
      send_pattern(from, to, *from.stream, next_word);
      send_pattern(from, to, *to.stream, next_word);
    }
  }
}

PeerBuffers::Blocks::node_type PeerBuffers::take(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  auto found = idle_.lower_bound(bytes);
  if (found == idle_.end())
    found = idle_.emplace(bytes, Block{gpu_.allocate(bytes), gpu_.new_stream()});
  return idle_.extract(found);
}

Memory PeerBuffers::lend(int64_t bytes, Stream& stream) {
  const auto node = std::make_shared<Blocks::node_type>(take(bytes));
  stream.wait_for(*node->mapped().returned);
  return {node->mapped().memory.get(), [this, node, &stream](std::byte* /*data*/) {
            try {
              node->mapped().returned->wait_for(stream);
            } catch (const Error&) {
              return;  // The block is freed instead, which waits for the GPU.
            }
            const std::lock_guard lock(mutex_);
            idle_.insert(std::move(*node));
          }};
}

}  // namespace shardwright::cuda
