#include "shardwright/sharding/collective/round_exchange.h"

#include <algorithm>
#include <cstring>

#include "shardwright/core/read_error.h"
#include "shardwright/quant/cuda/transfer.h"

namespace shardwright {

MessageSizes RoundExchange::sizes_of(const RankMessage& message) const {
  MessageSizes sizes{std::ssize(message.request), std::ssize(message.response),
                     static_cast<int32_t>(message.lookups.size())};
  static_assert(kResponseAlignment == 16);
  sizes.skew = skew_of(message.response) & 15;
  const SharedBuffers* const shared = buffers_shared_with(message.rank);
  if (const auto offset = shared == nullptr ? std::nullopt : shared->offset_of(message.response))
    sizes.shared_line = (*offset / kCacheLineBytes + 1) & ((1 << 28) - 1);
  return sizes;
}

MutableBytes RoundExchange::borrow_response(int sender, const MessageSizes& sizes) const {
  const SharedBuffers* const shared = buffers_shared_with(sender);
  require_well_formed(shared != nullptr && sizes.skew == 0, sender);
  const MutableBytes response =
      shared->borrow((int64_t{sizes.shared_line} - 1) * kCacheLineBytes, sizes.response_bytes);
  require_well_formed(!response.empty(), sender);
  return response;
}

void RoundExchange::start(Round& round, std::span<const MessageSizes> heard,
                          std::span<const RankMessage> own, const ShardRequest& common) {
  const size_t ranks = heard.size();
  send_.assign(ranks, {});
  receive_.assign(ranks, {});
  served_.clear();
  if (!setup_.same_batch) {
    or_abandon(round, "ids", [&] { prepare_requests(heard, own); });
    exchange(round, "ids");
  }

  or_abandon(round, "outputs", [&] {
    send_.assign(ranks, {});
    receive_.assign(ranks, {});
    if (!setup_.same_batch) add_received(heard, common);
    for (const RankMessage& message : own) {
      if (message.rank != setup_.rank) {
        receive_[message.rank] = message.response;
        continue;
      }
      const size_t labels = setup_.same_batch ? 0 : message.lookups.size_bytes();
      served_.push_back({setup_.rank, true, common.version, common.deadline, message.lookups,
                         message.request.subspan(labels), message.response});
      if (setup_.same_batch) std::ranges::fill(send_, message.response);
      send_[setup_.rank] = {};
    }
    try {
      setup_.service->serve(served_);
    } catch (const ReadError&) {
      failed_read_ = std::current_exception();
    }
  });
}

void RoundExchange::finish(Round& round) {
  if (!served_.empty()) or_abandon(round, "outputs", [&] { synchronize(); });
  if (setup_.reads_files) share_failed_reads(round);
  exchange(round, "outputs");
  on_gpu_.reset();
}

void RoundExchange::share_failed_reads(Round& round) {
  const std::exception_ptr own = std::exchange(failed_read_, nullptr);
  const std::vector<HeaderPayload> heard = round.exchange_headers(HeaderPayload{own ? 1 : 0});
  if (std::ranges::count(heard, HeaderPayload{}) == std::ssize(heard)) return;
  try {
    round.exchange_headers(HeaderPayload{}, own);
  } catch (const Error& error) {
    throw ReadError(error.what());
  }
}

void RoundExchange::prepare_requests(std::span<const MessageSizes> heard,
                                     std::span<const RankMessage> own) {
  constexpr int64_t kMostBytes = int64_t{1} << 44;  // Their sum over all ranks cannot overflow.
  const size_t ranks = heard.size();
  for (int sender = 0; sender < std::ssize(heard); ++sender) {
    const MessageSizes& sizes = heard[sender];
    require_well_formed(within(sizes.request_bytes, kMostBytes) &&
                            within(sizes.response_bytes, kMostBytes) &&
                            within(sizes.lookups, sizes.request_bytes / kShardLookupBytes),
                        sender);
  }
  const auto size_of = [&](size_t block) {
    const MessageSizes& sizes = heard[block / 2];
    if (block % 2 == 0) return sizes.request_bytes;
    return sizes.shared_line > 0 ? 0 : sizes.skew + sizes.response_bytes;
  };
  if (setup_.stream == nullptr) {
    on_host_.lay_out(2 * ranks, size_of);
  } else {
    on_gpu_.emplace(*setup_.stream);
  }
  const auto allocate = [&](size_t block) {
    if (!on_gpu_) return on_host_[block];
    const int64_t bytes = size_of(block);
    return bytes == 0 ? MutableBytes() : MutableBytes(on_gpu_->bytes(bytes), bytes);
  };
  requests_.resize(ranks);
  responses_.resize(ranks);
  for (size_t sender = 0; sender < ranks; ++sender) {
    receive_[sender] = requests_[sender] = allocate(2 * sender);
    responses_[sender] = heard[sender].shared_line > 0
                             ? borrow_response(static_cast<int>(sender), heard[sender])
                             : allocate(2 * sender + 1).subspan(heard[sender].skew);
  }

  for (const RankMessage& message : own) {
    if (message.rank == setup_.rank) continue;
    const Bytes labels = std::as_bytes(message.lookups);
    if (on_gpu_) {
      setup_.stream->upload(message.request.data(), labels.data(), std::ssize(labels));
    } else {
      std::ranges::copy(labels, message.request.begin());
    }
    send_[message.rank] = message.request;
  }
  if (!own.empty() || std::ranges::any_of(heard, &MessageSizes::request_bytes)) synchronize();
}

void RoundExchange::add_received(std::span<const MessageSizes> heard, ShardRequest request) {
  int64_t count = 0;
  for (const MessageSizes& sizes : heard) count += sizes.lookups;
  lookups_.resize(count);
  // From a GPU, all senders' lookups come to the host in one copy.
  ShardLookup* const gathered =
      on_gpu_ && count > 0 ? on_gpu_->array<ShardLookup>(count) : lookups_.data();
  int64_t first = 0;
  for (int sender = 0; sender < std::ssize(heard); first += heard[sender++].lookups) {
    if (requests_[sender].empty() && responses_[sender].empty()) continue;
    const MutableBytes labels = requests_[sender].first(heard[sender].lookups * kShardLookupBytes);
    auto* const to = reinterpret_cast<std::byte*>(gathered + first);
    if (on_gpu_) {
      const int gpu = on_gpu_->device().index;
      setup_.stream->copy({gpu, to}, {gpu, labels.data()}, std::ssize(labels));
    } else {
      std::ranges::copy(labels, to);
    }
    request.sender = sender;
    request.lookups = std::span(lookups_).subspan(first, heard[sender].lookups);
    request.arrays = requests_[sender].subspan(labels.size());
    send_[sender] = request.response = responses_[sender];
    served_.push_back(request);
  }
  if (!on_gpu_ || count == 0) return;
  std::ranges::copy(cuda::download(gathered, count, *setup_.stream), lookups_.begin());
}

void RoundExchange::exchange(Round& round, std::string_view step) {
  if (std::ranges::all_of(send_, &Bytes::empty) &&
      std::ranges::all_of(receive_, &MutableBytes::empty)) {
    return;
  }
  round.exchange(step, send_, receive_,
                 setup_.stream == nullptr ? DeviceId{} : setup_.stream->gpu().id());
}

void RoundExchange::synchronize() const {
  if (setup_.stream != nullptr) setup_.stream->synchronize();
}

}  // namespace shardwright
