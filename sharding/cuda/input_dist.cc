#include "shardwright/sharding/cuda/input_dist.h"

#include <algorithm>
#include <numeric>

#include "shardwright/core/digest.h"
#include "shardwright/quant/cuda/transfer.h"

namespace shardwright {
namespace {

cuda::IdSelection selection_of(const ShardRoute& route, const GpuBatch& batch) {
  const int64_t bags = batch.bound().range_of(route.feature).bags;
  const int64_t id_count = route.table->ids.id_count;
  cuda::IdSelection selection{.offsets = batch.offsets_of(route.feature, route.first_bag_of(bags)),
                              .bags = route.end_bag_of(bags) - route.first_bag_of(bags),
                              .id_count = id_count,
                              .end_id = id_count,
                              .takes_strays = true};
  if (!route.routing.is_bucketized) return selection;
  const Shard& shard = route.table->shards[route.set().first_shard];
  selection.first_id = shard.row_offset;
  selection.end_id = shard.row_offset + shard.rows;
  selection.takes_strays = route.routing.combine == Combine::kScatter && shard.row_offset == 0;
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
                                           .element_bytes = sizeof(int64_t),
                                           .from_strides = {1, 1},
                                           .to_strides = {1, 1},
                                           .from_rows = scratch.upload(indices)});
  return cuda::download(picked, std::ssize(indices), scratch.stream());
}

}  // namespace

GpuInputDist::GpuInputDist(const LookupPlan& plan, std::span<const cuda::CountTask> checks,
                           const GpuBatch& batch, cuda::Scratch& scratch)
    : batch_(batch), scratch_(scratch) {
  std::vector<int64_t> first_bags = {0};
  for (const ShardRoute* route : plan.sent) {
    sent_.push_back({route, selection_of(*route, batch)});
    first_bags.push_back(first_bags.back() + sent_.back().selection.bags);
  }
  auto* counts = scratch.array<int64_t>(first_bags.back());
  cuda::TaskList<cuda::CountTask> tasks;
  for (size_t r = 0; r < sent_.size(); ++r) {
    tasks.add({.selection = sent_[r].selection,
               .counts = counts + first_bags[r],
               .has_weights = sent_[r].route->routing.has_weights});
  }
  for (const cuda::CountTask& check : checks) tasks.add(check);
  const bool digests = plan.caller.same_batch && !sent_.empty();
  uint64_t* words = digests ? scratch.upload(std::vector<uint64_t>(cuda::kBlockThreads)) : nullptr;
  scratch.stream().launch(cuda::CountKernel{tasks.upload(scratch), batch.ids(), batch.faults(),
                                            words, batch.weights()});
  if (sent_.empty()) return;

  const int64_t* places = cuda::scan({{.lengths = cuda::Indices::of(counts),
                                       .has_lengths = true,
                                       .bags = first_bags.back(),
                                       .ids = batch.id_count() * std::ssize(sent_)}},
                                     scratch);
  const std::vector<int64_t> first_ids = download_some(places, first_bags, scratch);
  for (size_t r = 0; r < sent_.size(); ++r) {
    Sent& sent = sent_[r];
    sent.ids = first_ids[r + 1] - first_ids[r];
    sent.places = places + first_bags[r];
    const ShardRouting& routing = sent.route->routing;
    if (routing.is_sequence() && routing.combine != Combine::kSum) {
      sent.origins = scratch.array<int64_t>(sent.ids);
    }
  }
  if (!digests) return;
  const std::vector<uint64_t> sums = cuda::download(words, cuda::kBlockThreads, scratch.stream());
  digest_ = Digest()
                .add(plan.digest)
                .add(std::reduce(sums.begin(), sums.end()))
                .add(std::as_bytes(std::span(first_bags)))
                .add(std::as_bytes(std::span(first_ids)))
                .value();
}

MutableTensorView GpuInputDist::response(const ShardRoute& route) const {
  const Sent& sent = sent_[route.sent_index];
  return MutableTensorView::matrix(sent.response, route.routing.response_type,
                                   route.routing.response_rows(sent.selection.bags, sent.ids),
                                   route.routing.columns);
}

std::span<std::byte> GpuInputDist::Chunk::response() const {
  const ShardRouting& routing = sent->route->routing;
  return {sent->response + routing.response_bytes(first_bag, first_id),
          static_cast<size_t>(routing.response_bytes(bags, ids))};
}

// No chunk and its response exceed `most_bytes`, unless a single bag does. If it has to cut, it
// waits for the stream.
std::vector<GpuInputDist::Chunk> GpuInputDist::cut(const Sent& sent, int64_t most_bytes) const {
  const ShardRouting& routing = sent.route->routing;
  const int64_t bags = sent.selection.bags;
  const auto fits = [&](int64_t own_bags, int64_t ids) {
    return routing.request_bytes(own_bags, ids) + routing.response_bytes(own_bags, ids) <=
           most_bytes;
  };
  if (routing.response_rows(bags, sent.ids) == 0) return {};
  if (fits(bags, sent.ids)) return {{&sent, 0, 0, bags, sent.ids}};

  const std::vector<int64_t> places = cuda::download(sent.places, bags + 1, scratch_.stream());
  std::vector<Chunk> chunks = {{&sent}};
  for (int64_t bag = 0; bag < bags; ++bag) {
    const int64_t ids = places[bag + 1] - places[bag];
    if (const Chunk& last = chunks.back(); routing.response_rows(last.bags, last.ids) > 0 &&
                                           routing.response_rows(1, ids) > 0 &&
                                           !fits(last.bags + 1, last.ids + ids)) {
      chunks.push_back({&sent, bag, places[bag] - places[0]});
    }
    ++chunks.back().bags;
    chunks.back().ids += ids;
  }
  return chunks;
}

cuda::PackTask GpuInputDist::pack_task(const Chunk& chunk, std::byte* request) {
  const Sent& sent = *chunk.sent;
  const ShardRouting& routing = sent.route->routing;
  cuda::PackTask task{.selection = sent.selection,
                      .places = sent.places + chunk.first_bag,
                      .ids = request + routing.ids_at(chunk.bags),
                      .has_wide_ids = routing.id_type == ScalarType::kInt64};
  task.selection.offsets += chunk.first_bag;
  task.selection.bags = chunk.bags;
  if (!routing.is_sequence()) task.offsets = reinterpret_cast<int64_t*>(request);
  if (routing.has_weights) {
    task.weights = reinterpret_cast<float*>(request + routing.weights_at(chunk.bags, chunk.ids));
  }
  if (sent.origins != nullptr) task.origins = sent.origins + chunk.first_id;
  return task;
}

void GpuInputDist::pack(const ShardClient& client,
                        const std::function<std::byte*(int64_t bytes)>& allocate) {
  const int64_t label_bytes = client.label_bytes();
  const auto padded_bytes = [&](const Sent& sent) {
    return round_up(response(*sent.route).size_bytes(), kResponseAlignment);
  };
  std::vector<Chunk> chunks;
  int64_t request_bytes = 0;
  int64_t response_bytes = 0;
  for (const Sent& sent : sent_) {
    response_bytes += padded_bytes(sent);
    for (const Chunk& chunk : cut(sent, client.room_bytes(sent.route->set().rank) - label_bytes)) {
      chunks.push_back(chunk);
      lookups_.push_back({sent.route->key, chunk.bags, chunk.ids});
      request_bytes += label_bytes + chunk.request_bytes();
    }
  }
  // The responses lie in the routes' order, so those of one message are one block.
  std::byte* next = sent_.empty() ? nullptr : allocate(response_bytes + request_bytes);
  // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): it is null only without routes.
  for (Sent& sent : sent_) sent.response = std::exchange(next, next + padded_bytes(sent));

  messages_.resize(1);
  cuda::TaskList<cuda::PackTask> tasks;
  for (size_t first = 0, end = 0, index = 0; first < chunks.size(); first = end) {
    const int rank = chunks[first].rank();
    for (int64_t bytes = 0; end < chunks.size() && chunks[end].rank() == rank; ++end) {
      bytes += label_bytes + chunks[end].request_bytes() + std::ssize(chunks[end].response());
      const bool continues_route = chunks[end].first_bag > 0;
      if (end > first && (continues_route || bytes > client.room_bytes(rank))) break;
    }
    std::byte* const start = next;
    next += label_bytes * static_cast<int64_t>(end - first);
    for (size_t c = first; c < end; next += chunks[c++].request_bytes()) {
      tasks.add(pack_task(chunks[c], next));
    }
    index = first > 0 && chunks[first - 1].rank() == rank ? index + 1 : 0;
    messages_.resize(std::max(messages_.size(), index + 1));
    messages_[index].push_back(
        {rank,
         std::span(lookups_).subspan(first, end - first),
         {start, next},
         {chunks[first].response().begin(), chunks[end - 1].response().end()}});
  }
  for (const std::vector<RankMessage>& messages : messages_) {
    micro_batches_.push_back({messages, &messages == &messages_.back(), digest_});
  }
  scratch_.stream().launch(
      cuda::PackKernel{tasks.upload(scratch_), batch_.ids(), batch_.weights()});
}

}  // namespace shardwright
