#include "shardwright/sharding/cuda/gpu_carrier.h"

#include <algorithm>

#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/sharding/collective/message_check.h"

namespace shardwright {
namespace {

// All that a rank needs to answer a message, whichever outputs the asker has selected.
struct Label {
  ShardKey key;
  int64_t bags = 0;
  int64_t ids = 0;
  int64_t message_at = 0;  // In the block that goes out.
  int64_t reply_at = 0;    // In the block that comes back, plus its skew.
};
static_assert(std::has_unique_object_representations_v<Label> && sizeof(Label) % 8 == 0);

constexpr int64_t kLabelBytes = sizeof(Label);

// Of all the ranks' blocks, in one trip to the host.
std::vector<Label> read_labels(std::span<const Load> heard, std::span<const MutableBytes> blocks,
                               cuda::Scratch& scratch) {
  int64_t count = 0;
  for (size_t rank = 0; rank < heard.size(); ++rank) {
    require_sound(heard[rank].questions * kLabelBytes <= heard[rank].question_bytes, rank);
    count += heard[rank].questions;
  }
  auto* const labels = scratch.array<Label>(count);
  const int gpu = scratch.device().index;
  Label* next = labels;
  for (size_t rank = 0; rank < heard.size(); ++rank) {
    scratch.stream().copy({gpu, reinterpret_cast<std::byte*>(next)}, {gpu, blocks[rank].data()},
                          heard[rank].questions * kLabelBytes);
    next += heard[rank].questions;
  }
  return cuda::download(labels, count, scratch.stream());
}

// That it names a shard of this process.
void check_key(const ShardKey& key, const ResidentWeights& weights, size_t sender) {
  require_sound(within(key.table, std::ssize(weights.tables()) - 1), sender);
  const ResidentTable& table = weights.tables()[key.table];
  require_sound(within(key.feature, std::ssize(table.table.config->feature_names) - 1) &&
                    within(key.shard, std::ssize(table.shards) - 1) &&
                    table.shards[key.shard].memory != nullptr && is_output_type(key.reply_type),
                sender);
}

// That the message and its reply lie inside their blocks. The bags' own offsets are on the GPU,
// and are not checked.
void check_extents(const Label& label, const GpuMessage& message, const Load& load, int64_t skew,
                   size_t sender) {
  require_sound(
      within(label.ids, load.question_bytes) &&
          within(label.bags, message.shard->is_sequence ? kUnlimited : load.question_bytes) &&
          within(label.message_at, load.question_bytes - message.bytes()) &&
          label.message_at % 8 == 0 && label.reply_at >= skew &&
          within(label.reply_at - skew, load.answer_bytes - message.reply_bytes()) &&
          label.reply_at % element_bytes(label.key.reply_type) == 0,
      sender);
}

}  // namespace

GpuCarrier::GpuCarrier(const CarrierSetup& setup)
    : setup_(setup), rank_(setup.weights->gpus()->at(setup.rank)), by_rank_(setup.quotas.size()) {}

void GpuCarrier::ask(GpuRequest& request, const GpuBatch& batch, cuda::Scratch& home) {
  request_ = &request;
  home_ = &home;
  messages_.emplace(request.routes(),
                    ShipmentRules{.room_on = [&](int rank) { return setup_.quotas[rank]; },
                                  .allocate = [&](int64_t bytes) { return home.bytes(bytes); },
                                  .label_bytes = setup_.same_batch ? 0 : kLabelBytes},
                    batch, home);
  for (const RankMessage& message : messages_->all()) {
    by_rank_[message.rank].push_back(&message);
    if (!setup_.same_batch) label(message);
  }
}

void GpuCarrier::label(const RankMessage& message) {
  std::vector<Label> labels;
  labels.reserve(message.chunks.size());
  for (const GpuChunk& chunk : message.chunks) {
    labels.push_back({chunk.shard->key, chunk.bags, chunk.ids, chunk.message - message.out.data(),
                      message.skew() + (chunk.reply() - message.back.data())});
  }
  home_->stream().upload(message.out.data(), reinterpret_cast<const std::byte*>(labels.data()),
                         std::ssize(labels) * kLabelBytes);
}

bool GpuCarrier::advance() {
  ++piece_;
  return std::ranges::any_of(by_rank_,
                             [&](const auto& own) { return piece_ + 1 < std::ssize(own); });
}

const RankMessage* GpuCarrier::current(size_t rank) const {
  return piece_ < std::ssize(by_rank_[rank]) ? by_rank_[rank][piece_] : nullptr;
}

Load GpuCarrier::load_for(int rank) const {
  const RankMessage* message = current(rank);
  if (message == nullptr) return {};
  return {std::ssize(message->out), std::ssize(message->back), std::ssize(message->chunks)};
}

void GpuCarrier::carry(Round& round, std::span<const Load> heard, bool asking) {
  if (!setup_.same_batch) return exchange_answers(round, heard, asking);
  if (asking) share_answers(round);
}

void GpuCarrier::exchange(Round& round, std::string_view step, std::span<const Bytes> send,
                          std::span<const MutableBytes> receive) const {
  if (std::ranges::all_of(send, &Bytes::empty) &&
      std::ranges::all_of(receive, &MutableBytes::empty)) {
    return;
  }
  round.exchange(step, send, receive, rank_.gpu.id());
}

void GpuCarrier::exchange_answers(Round& round, std::span<const Load> heard, bool asking) {
  const size_t ranks = heard.size();
  cuda::Scratch scratch(*rank_.stream);
  std::vector<Bytes> out(ranks);
  std::vector<MutableBytes> back(ranks);
  std::vector<MutableBytes> questions(ranks);
  const bool is_asked = std::ranges::any_of(heard, &Load::questions);
  or_abandon(round, "ids", [&] {
    for (size_t rank = 0; rank < ranks; ++rank) {
      if (const RankMessage* message = asking ? current(rank) : nullptr) {
        out[rank] = message->out;
        back[rank] = message->back;
      }
      if (const int64_t bytes = heard[rank].question_bytes; bytes > 0) {
        questions[rank] = {scratch.bytes(bytes), static_cast<size_t>(bytes)};
      }
    }
    if (asking && piece_ == 0) home_->stream().synchronize();
    if (is_asked) rank_.stream->synchronize();
  });
  exchange(round, "ids", out, questions);

  std::vector<Bytes> answers(ranks);
  or_abandon(round, "outputs", [&] {
    if (is_asked) answers = answer(heard, questions, scratch);
  });
  exchange(round, "outputs", answers, back);
}

std::vector<Bytes> GpuCarrier::answer(std::span<const Load> heard,
                                      std::span<const MutableBytes> questions,
                                      cuda::Scratch& scratch) const {
  const std::vector<Label> labels = read_labels(heard, questions, scratch);
  std::span<const Label> left = labels;
  std::vector<Bytes> answers(heard.size());
  cuda::Lookups lookups;
  for (size_t rank = 0; rank < heard.size(); ++rank) {
    if (heard[rank].questions == 0) continue;
    const int64_t skew = left.front().reply_at;
    require_sound(within(skew, 15), rank);
    std::byte* const replies = scratch.bytes(skew + heard[rank].answer_bytes);
    answers[rank] = {replies + skew, static_cast<size_t>(heard[rank].answer_bytes)};
    for (const Label& label : left.first(heard[rank].questions)) {
      check_key(label.key, *setup_.weights, rank);
      const ShardUse shard(*setup_.weights, label.key);
      const GpuMessage message{&shard, label.bags, label.ids};
      check_extents(label, message, heard[rank], skew, rank);
      message.add_lookup(questions[rank].data() + label.message_at, replies + label.reply_at,
                         lookups);
    }
    left = left.subspan(heard[rank].questions);
  }
  lookups.launch(scratch);
  scratch.stream().synchronize();
  return answers;
}

// Every rank has made the same messages, so each answers its own where they lie, and tells all.
void GpuCarrier::share_answers(Round& round) {
  const RankMessage* own = current(setup_.rank);
  or_abandon(round, "outputs", [&] {
    cuda::Lookups lookups;
    for (const GpuChunk& chunk : own == nullptr ? std::span<const GpuChunk>() : own->chunks) {
      chunk.add_lookup(chunk.message, chunk.reply(), lookups);
    }
    lookups.launch(*home_);
    home_->stream().synchronize();
  });
  std::vector<Bytes> send(by_rank_.size());
  std::vector<MutableBytes> receive(by_rank_.size());
  for (size_t rank = 0; rank < by_rank_.size(); ++rank) {
    if (std::cmp_equal(rank, setup_.rank)) continue;
    if (own != nullptr) send[rank] = own->back;
    if (const RankMessage* theirs = current(rank)) receive[rank] = theirs->back;
  }
  exchange(round, "outputs", send, receive);
}

}  // namespace shardwright
