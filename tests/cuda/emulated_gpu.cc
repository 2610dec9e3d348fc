#include "shardwright/tests/cuda/emulated_gpu.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "shardwright/core/error.h"
#include "shardwright/quant/cuda/gpu.h"
#include "shardwright/tests/cuda/emulated_grid.h"
#include "shardwright/tests/cuda/graph_capture.h"
#include "shardwright/tests/cuda/guarded_memory.h"

namespace shardwright::cuda {
namespace {

constexpr int kGpus = 4;

// One for everything: an emulated GPU does one thing at a time.
std::unique_lock<std::recursive_mutex> take_turn() {
  static auto& mutex = *new std::recursive_mutex;
  return std::unique_lock(mutex);
}

struct Queue {
  struct Work {
    std::function<void()> run;
    // Or: wait until that queue has done so much.
    std::shared_ptr<Queue> other;
    int64_t count = 0;
  };

  std::deque<Work> pending;
  int64_t done = 0;
  std::optional<std::vector<Work>> graph;  // While capturing.

  int64_t given() const { return done + std::ssize(pending); }

  void add(Work work) {
    graph ? graph->push_back(std::move(work)) : pending.push_back(std::move(work));
  }

  // What it waits for runs before any of its own work that need not, to show up a missing wait.
  void run_up_to(int64_t count) {
    for (int64_t i = done; i < count; i = std::max(i + 1, done)) {
      if (const std::shared_ptr<Queue> other = pending[i - done].other) {
        other->run_up_to(pending[i - done].count);
      }
    }
    for (; done < count; ++done) {
      if (pending.front().run) pending.front().run();
      pending.pop_front();
    }
  }
};

class EmulatedGpu final : public Gpu {
 public:
  explicit EmulatedGpu(int index) : index_(index) {}

  DeviceId id() const override { return {DeviceType::kCuda, index_}; }
  std::string name() const override { return "emulated GPU"; }
  double peak_bytes_per_second() const override { return 1e9; }
  // Small, so that most arrays are allocations of their own, with poison between them.
  int64_t granule_bytes() const override { return 128; }
  int64_t available_bytes() const override { return limit; }
  void enable_peer_access(Gpu& /*peer*/) override {}

  Memory allocate_mapped(int64_t bytes) override {
    const auto turn = take_turn();
    ++counters.allocations;
    const Memory host = host_device().allocate(bytes);
    mapped[host.get()] = bytes;
    return {host.get(), [this, host](std::byte* data) {
              const auto later_turn = take_turn();
              synchronize();
              mapped.erase(data);
            }};
  }

  Memory allocate(int64_t bytes) override {
    const auto turn = take_turn();
    const std::shared_ptr<std::byte> block = reserve(bytes);
    const GuardedMemory::Open open(memory);
    GuardedMemory::begin_life(block.get(), bytes);
    counters.lasting_bytes += lasting_[block.get()] = bytes;
    return {block.get(), [this, block, bytes](std::byte* data) {
              const auto later_turn = take_turn();
              synchronize();
              GuardedMemory::end_life(data, bytes);
              lasting_.erase(data);
            }};
  }

  std::shared_ptr<Stream> new_stream() override;
  std::shared_ptr<Stream> stream(void* handle) override;

  void synchronize() override {
    const auto turn = take_turn();
    ++counters.host_waits;
    for (const std::shared_ptr<Queue>& queue : queues_) queue->run_up_to(queue->given());
  }

  std::shared_ptr<std::byte> reserve(int64_t bytes) {
    ++counters.allocations;
    if (bytes <= limit) return memory.reserve(bytes);
    fail(ErrorKind::kUnavailable, "cuda:{}: cannot allocate {}", index_, format_bytes(bytes));
  }

  void require_own(const std::byte* address) const {
    const std::span<const std::byte> own = memory.addresses();
    if (address >= own.data() && address < own.data() + own.size()) return;
    fail(ErrorKind::kInternal, "a copy names memory that is not cuda:{}'s", index_);
  }

  void require_lasting(const std::byte* address, int64_t bytes) const {
    if (auto block = lasting_.upper_bound(address); block != lasting_.begin()) {
      --block;
      if (address + bytes <= block->first + block->second) return;
    }
    fail(ErrorKind::kInternal, "a copy between GPUs names memory of a stream of cuda:{}", index_);
  }

  GuardedMemory memory;
  std::map<const void*, int64_t> mapped;
  bool loses_peer_copies = false;
  Random random{1};
  EmulatedCounters counters;
  int64_t stream_bytes = 0;
  int64_t limit = int64_t{1} << 30;

 private:
  const int index_;
  std::map<const std::byte*, int64_t> lasting_;  // What allocate() has returned, with its size.
  std::vector<std::shared_ptr<Queue>> queues_ = {std::make_shared<Queue>()};  // The default first.
};

EmulatedGpu& emulated(int index) { return static_cast<EmulatedGpu&>(open_gpu(index)); }

class EmulatedStream final : public Stream {
 public:
  EmulatedStream(EmulatedGpu& gpu, std::shared_ptr<Queue> queue, void* handle)
      : gpu_(gpu), queue_(std::move(queue)), handle_(handle) {}

  Gpu& gpu() const override { return gpu_; }
  void* handle() const override { return handle_; }
  Queue& queue() const { return *queue_; }

  Memory allocate(int64_t bytes) override {
    if (bytes == 0) return nullptr;
    const auto turn = take_turn();
    const std::shared_ptr<std::byte> block = gpu_.reserve(bytes);
    add([&gpu = gpu_, block, bytes] {
      GuardedMemory::begin_life(block.get(), bytes);
      gpu.counters.peak_stream_bytes =
          std::max(gpu.counters.peak_stream_bytes, gpu.stream_bytes += bytes);
    });
    return {block.get(), [self = *this, block, bytes](std::byte* /*data*/) {
              self.add([&gpu = self.gpu_, block, bytes] {
                GuardedMemory::end_life(block.get(), bytes);
                gpu.stream_bytes -= bytes;
              });
            }};
  }

  void upload(std::byte* to, const std::byte* from, int64_t bytes) override {
    if (bytes == 0) return;
    const auto turn = take_turn();
    gpu_.require_own(to);
    ++gpu_.counters.transfers;
    add([to, copy = std::vector(from, from + bytes)] {
      std::memcpy(to, copy.data(), copy.size());
    });
  }

  void download(std::byte* to, const std::byte* from, int64_t bytes) override {
    if (bytes == 0) return;
    const auto turn = take_turn();
    gpu_.require_own(from);
    ++gpu_.counters.transfers;
    add([=] { std::memcpy(to, from, bytes); });
    synchronize();
  }

  void copy(Address to, Address from, int64_t bytes) override {
    if (bytes == 0) return;
    const auto turn = take_turn();
    emulated(to.gpu).require_own(to.data);
    emulated(from.gpu).require_own(from.data);
    if (to.gpu != from.gpu) {
      for (const Address end : {to, from}) emulated(end.gpu).require_lasting(end.data, bytes);
      emulated(to.gpu).counters.bytes_from_peers += bytes;
      if (emulated(to.gpu).loses_peer_copies) return;
    }
    queue_->add({[=] {
      const GuardedMemory::Open target(emulated(to.gpu).memory);
      const GuardedMemory::Open source(emulated(from.gpu).memory);
      std::memcpy(to.data, from.data, bytes);
    }});
  }

  void launch(const Kernel& kernel) override {
    if (blocks_of(kernel) == 0) return;
    const auto turn = take_turn();
    ++gpu_.counters.launches;
    ++gpu_.counters.launches_by_kernel[kernel.index()];
    add([&gpu = gpu_, run = prepare_on_cpu(kernel)] {
      run({gpu.memory.addresses(), gpu.mapped}, gpu.random);
    });
  }

  void wait_for(Stream& other) override {
    const auto turn = take_turn();
    const std::shared_ptr<Queue>& theirs = static_cast<EmulatedStream&>(other).queue_;
    if (queue_->graph || theirs->graph) fail(ErrorKind::kInternal, "a wait crosses a capture");
    queue_->add({.other = theirs, .count = theirs->given()});
  }

  void synchronize() override {
    const auto turn = take_turn();
    if (queue_->graph)
      fail(ErrorKind::kInternal, "the host waited for a stream during its capture");
    ++gpu_.counters.host_waits;
    queue_->run_up_to(queue_->given());
  }

  bool is_capturing() override {
    const auto turn = take_turn();
    return queue_->graph.has_value();
  }

 private:
  void add(std::function<void()> work) const {
    const auto turn = take_turn();
    queue_->add({[&memory = gpu_.memory, work = std::move(work)] {
      const GuardedMemory::Open open(memory);
      work();
    }});
  }

  EmulatedGpu& gpu_;
  std::shared_ptr<Queue> queue_;
  void* handle_;
};

std::shared_ptr<Stream> EmulatedGpu::new_stream() {
  const auto turn = take_turn();
  queues_.erase(std::remove_if(queues_.begin() + 1, queues_.end(),
                               [](const auto& queue) {
                                 return queue.use_count() == 1 && queue->pending.empty();
                               }),
                queues_.end());
  return stream(queues_.emplace_back(std::make_shared<Queue>()).get());
}

std::shared_ptr<Stream> EmulatedGpu::stream(void* handle) {
  const auto turn = take_turn();
  for (const std::shared_ptr<Queue>& queue : queues_) {
    if (handle != nullptr && handle != queue.get()) continue;
    return std::make_shared<EmulatedStream>(*this, queue, handle);
  }
  fail(ErrorKind::kUnavailable, "cuda:{}: cannot use the stream, which is another GPU's", index_);
}

}  // namespace

int gpu_count() { return kGpus; }

Gpu& open_gpu(int index) {
  static auto& gpus = *new std::deque<EmulatedGpu>;
  const auto turn = take_turn();
  if (index < 0 || index >= kGpus) {
    fail(ErrorKind::kUnavailable, "there is no cuda:{}; this process sees {} GPUs", index, kGpus);
  }
  while (std::ssize(gpus) <= index) gpus.emplace_back(static_cast<int>(gpus.size()));
  return gpus[index];
}

EmulatedCounters take_counters(int gpu) {
  const auto turn = take_turn();
  emulated(gpu).synchronize();
  --emulated(gpu).counters.host_waits;
  return std::exchange(emulated(gpu).counters, {});
}

void limit_emulated_memory(int gpu, int64_t bytes) {
  const auto turn = take_turn();
  emulated(gpu).limit = bytes;
}

void lose_peer_copies(int gpu, bool loses) {
  const auto turn = take_turn();
  emulated(gpu).loses_peer_copies = loses;
}

std::function<void()> capture_graph(Stream& stream, const std::function<void()>& body) {
  const auto turn = take_turn();
  Queue& queue = static_cast<EmulatedStream&>(stream).queue();
  queue.graph.emplace();
  try {
    body();
  } catch (...) {
    queue.graph.reset();
    throw;
  }
  return [&queue, graph = *std::exchange(queue.graph, std::nullopt)] {
    const auto later_turn = take_turn();
    for (const Queue::Work& work : graph) queue.add(work);
  };
}

}  // namespace shardwright::cuda
