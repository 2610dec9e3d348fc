#include "shardwright/sharding/cuda/input_dist.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "shardwright/quant/cuda/transfer.h"

namespace shardwright {
namespace {

constexpr int64_t kWordBytes = sizeof(int64_t);

cuda::IdSelection selection_of(const GpuRoute& route, int64_t first_bag, int64_t bags) {
  cuda::IdSelection selection = route.shard->selection;
  selection.offsets = route.offsets + first_bag;
  selection.bags = bags;
  return selection;
}

// values[i] for each of `indices`.
std::vector<int64_t> download_some(const int64_t* values, const std::vector<int64_t>& indices,
                                   cuda::Scratch& scratch) {
  auto* picked = scratch.array<int64_t>(std::ssize(indices));
  scratch.stream().launch(cuda::CopyKernel{.from = reinterpret_cast<const std::byte*>(values),
                                           .to = reinterpret_cast<std::byte*>(picked),
                                           .rows = std::ssize(indices),
                                           .columns = 1,
                                           .element_bytes = kWordBytes,
                                           .from_strides = {1, 1},
                                           .to_strides = {1, 1},
                                           .from_rows = scratch.upload(indices)});
  return cuda::download(picked, std::ssize(indices), scratch.stream());
}

}  // namespace

bool GpuMessage::has_wide_ids() const {
  return shard->selection.id_count > std::numeric_limits<int32_t>::max();
}

int64_t GpuMessage::ids_at() const {
  return shard->is_sequence || bags == 0 ? 0 : (bags + 1) * kWordBytes;
}

int64_t GpuMessage::weights_at() const {
  return ids_at() + round_up(ids * (has_wide_ids() ? 8 : 4), kWordBytes);
}

int64_t GpuMessage::bytes() const {
  return weights_at() + (shard->uses_batch_weights ? round_up(ids * 4, kWordBytes) : 0);
}

int64_t GpuMessage::reply_bytes() const {
  return reply_rows() * shard->columns() * element_bytes(shard->key.reply_type);
}

MutableTensorView GpuMessage::reply_at(std::byte* memory) const {
  return MutableTensorView::matrix(memory, shard->key.reply_type, reply_rows(), shard->columns());
}

void GpuMessage::add_lookup(const std::byte* message, std::byte* reply,
                            cuda::Lookups& lookups) const {
  cuda::LookupTask task = shard->task;
  task.ids = {message + ids_at(), has_wide_ids() ? 8 : 4, has_wide_ids()};
  if (!shard->is_sequence) task.offsets = reinterpret_cast<const int64_t*>(message);
  if (shard->uses_batch_weights) {
    task.weights.data = reinterpret_cast<const float*>(message + weights_at());
  }
  task.bags = task.rows = reply_rows();
  task.out = cuda::Matrix::of(reply_at(reply));
  lookups.add(task,
              static_cast<double>(ids) / static_cast<double>(std::max<int64_t>(task.bags, 1)));
}

std::byte* GpuChunk::reply() const {
  return route->reply + GpuMessage{shard, first_bag, first_id}.reply_bytes();
}

void count_ids(std::span<GpuRoute> routes, std::span<const cuda::CountTask> checks,
               const GpuBatch& batch, cuda::Scratch& scratch, uint64_t* digest) {
  std::vector<int64_t> first_bags = {0};
  for (const GpuRoute& route : routes) first_bags.push_back(first_bags.back() + route.bags);
  auto* counts = scratch.array<int64_t>(first_bags.back());
  cuda::TaskList<cuda::CountTask> tasks;
  for (size_t r = 0; r < routes.size(); ++r) {
    tasks.add({.selection = selection_of(routes[r], 0, routes[r].bags),
               .counts = counts + first_bags[r],
               .has_weights = routes[r].shard->uses_batch_weights});
  }
  for (const cuda::CountTask& check : checks) tasks.add(check);
  uint64_t* words =
      digest == nullptr ? nullptr : scratch.upload(std::vector<uint64_t>(cuda::kBlockThreads));
  scratch.stream().launch(cuda::CountKernel{tasks.upload(scratch), batch.ids(), batch.faults(),
                                            words, batch.weights()});
  if (routes.empty()) return;

  const int64_t* places = cuda::scan({{.lengths = cuda::Indices::of(counts),
                                       .has_lengths = true,
                                       .bags = first_bags.back(),
                                       .ids = batch.id_count() * std::ssize(routes)}},
                                     scratch);
  const std::vector<int64_t> first_ids = download_some(places, first_bags, scratch);
  for (size_t r = 0; r < routes.size(); ++r) {
    GpuRoute& route = routes[r];
    route.ids = first_ids[r + 1] - first_ids[r];
    route.places = places + first_bags[r];
    if (route.needs_origins) route.origins = scratch.array<int64_t>(route.ids);
  }
  if (digest == nullptr) return;
  const std::vector<uint64_t> sums = cuda::download(words, cuda::kBlockThreads, scratch.stream());
  *digest = std::reduce(sums.begin(), sums.end());
}

std::vector<GpuChunk> cut_route(const GpuRoute& route, int64_t most_bytes, cuda::Stream& stream) {
  const auto fits = [&](const GpuMessage& message) {
    return message.bytes() + message.reply_bytes() <= most_bytes;
  };
  if (route.reply_rows() == 0) return {};
  if (fits(route)) return {{route, &route}};

  const std::vector<int64_t> places = cuda::download(route.places, route.bags + 1, stream);
  std::vector<GpuChunk> chunks = {{{route.shard}, &route}};
  for (int64_t bag = 0; bag < route.bags; ++bag) {
    const int64_t ids = places[bag + 1] - places[bag];
    if (const GpuChunk& last = chunks.back();
        last.bags > 0 && !fits({route.shard, last.bags + 1, last.ids + ids})) {
      chunks.push_back({{route.shard}, &route, bag, places[bag] - places[0]});
    }
    ++chunks.back().bags;
    chunks.back().ids += ids;
  }
  return chunks;
}

void pack_chunks(std::span<const GpuChunk> chunks, const GpuBatch& batch, cuda::Scratch& scratch) {
  cuda::TaskList<cuda::PackTask> tasks;
  for (const GpuChunk& chunk : chunks) {
    const GpuRoute& route = *chunk.route;
    std::byte* const message = chunk.message;
    cuda::PackTask task{.selection = selection_of(route, chunk.first_bag, chunk.bags),
                        .places = route.places + chunk.first_bag,
                        .ids = message + chunk.ids_at(),
                        .has_wide_ids = chunk.has_wide_ids()};
    if (chunk.ids_at() > 0) task.offsets = reinterpret_cast<int64_t*>(message);
    if (chunk.shard->uses_batch_weights) {
      task.weights = reinterpret_cast<float*>(message + chunk.weights_at());
    }
    if (route.needs_origins) task.origins = route.origins + chunk.first_id;
    tasks.add(task);
  }
  scratch.stream().launch(cuda::PackKernel{tasks.upload(scratch), batch.ids(), batch.weights()});
}

}  // namespace shardwright
