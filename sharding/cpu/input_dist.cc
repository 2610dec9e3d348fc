#include "shardwright/sharding/cpu/input_dist.h"

#include <bit>
#include <vector>

namespace shardwright {
namespace {

void write_whole_stream(const MicroBatch& piece, size_t index, const Message& message) {
  const Batch& batch = piece.batch().batch();
  const Stream& stream = piece.routes().streams[index];
  const MicroBatch::FeaturePart& from = piece.feature(stream.feature);
  const MicroBatch::StreamPart& to = piece.stream(index);
  int64_t* ends = message.offsets().as<int64_t>() + to.first_bag + 1;
  BagLengths(batch).visit([&](const auto& length_of) {
    int64_t end = to.first_id;
    for (int64_t bag = 0; bag < from.bags; ++bag)
      ends[bag] = end += length_of(from.first_bag + bag);
  });
  copy_elements(batch.values.slice_rows(from.first_id, from.ids),
                message.ids().slice_rows(to.first_id, to.ids));
  if (!stream.has_weights) return;
  copy_elements(batch.weights->slice_rows(from.first_id, from.ids),
                message.weights().slice_rows(to.first_id, to.ids));
}

// Where a routed stream is being written.
struct Outlet {
  int64_t* ends = nullptr;  // Null if its rank is asked nothing.
  std::byte* ids = nullptr;
  float* weights = nullptr;
  int64_t next = 0;
};

template <typename Id>
void write_routed_streams(const MicroBatch& piece, size_t ask_index, std::span<Outlet> outlets) {
  const Batch& batch = piece.batch().batch();
  const Ask& ask = piece.routes().asks[ask_index];
  const MicroBatch::FeaturePart& from = piece.feature(ask.feature);
  const std::span<const int32_t> owners = piece.owners(ask_index);
  const TensorView ids = batch.values.slice_rows(from.first_id, from.ids);
  const BagLengths lengths(batch);
  int64_t i = 0;
  for (int64_t bag = 0; bag < from.bags; ++bag) {
    const int64_t length = lengths[from.first_bag + bag];
    for (int64_t position = 0; position < length; ++position, ++i) {
      if (owners[i] < 0) continue;
      Outlet& outlet = outlets[owners[i]];
      reinterpret_cast<Id*>(outlet.ids)[outlet.next] = ids.as<Id>()[i * ids.strides[0]];
      if (ask.weighting == Weighting::kPositions) {
        outlet.weights[outlet.next] = std::bit_cast<float>(static_cast<uint32_t>(position));
      } else if (ask.weighting == Weighting::kBatch) {
        outlet.weights[outlet.next] =
            batch.weights->as<float>()[(from.first_id + i) * batch.weights->strides[0]];
      }
      ++outlet.next;
    }
    for (const Outlet& outlet : outlets) {
      if (outlet.ends != nullptr) outlet.ends[bag] = outlet.next;
    }
  }
}

}  // namespace

void write_questions(const MicroBatch& piece, RankBuffers& messages) {
  const Routes& routes = piece.routes();
  const size_t ranks = routes.options.world_size;
  messages.lay_out(ranks, [&](size_t rank) { return piece.head(rank).size_bytes(); });
  const auto message_to = [&](size_t rank) { return Message{messages[rank].data()}; };
  std::vector<Question*> next_question(ranks);
  for (size_t rank = 0; rank < ranks; ++rank) {
    if (messages[rank].empty()) continue;
    const Message message = message_to(rank);
    message.head() = piece.head(rank);
    message.offsets().as<int64_t>()[0] = 0;
    next_question[rank] = message.questions().data();
  }

  for (size_t s = 0; s < routes.streams.size(); ++s) {
    const Stream& stream = routes.streams[s];
    if (stream.is_routed || messages[stream.rank].empty()) continue;
    write_whole_stream(piece, s, message_to(stream.rank));
  }

  std::vector<Outlet> outlets;
  for (size_t a = 0; a < routes.asks.size(); ++a) {
    const Ask& ask = routes.asks[a];
    outlets.assign(ask.legs, {});
    for (size_t l = 0; l < ask.legs; ++l) {
      const Leg& leg = routes.legs[ask.first_leg + l];
      if (messages[leg.rank].empty()) continue;
      const Message message = message_to(leg.rank);
      const MicroBatch::StreamPart& stream = piece.stream(leg.stream);
      outlets[l] = {message.offsets().as<int64_t>() + stream.first_bag + 1, message.ids().data,
                    message.weights().as<float>(), stream.first_id};
      const MicroBatch::LegPart& answer = piece.leg(ask.first_leg + l);
      if (answer.rows == 0) continue;
      *next_question[leg.rank]++ = {.table = static_cast<int32_t>(ask.table),
                                    .stripe = static_cast<int32_t>(ask.stripe_index),
                                    .table_feature = static_cast<int32_t>(ask.table_feature),
                                    .pooling = answer_pooling(ask),
                                    .weighting = ask.weighting,
                                    .answer_type = ask.answer_type,
                                    .first_bag = stream.first_bag,
                                    .bags = piece.feature(ask.feature).bags,
                                    .answer_at = answer.at};
    }
    if (!ask.is_routed) continue;
    if (piece.batch().batch().values.type == ScalarType::kInt64) {
      write_routed_streams<int64_t>(piece, a, outlets);
    } else {
      write_routed_streams<int32_t>(piece, a, outlets);
    }
  }
}

}  // namespace shardwright
