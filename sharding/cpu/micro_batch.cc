#include "shardwright/sharding/cpu/micro_batch.h"

#include <algorithm>

namespace shardwright {

void MicroBatch::start(const Routes& routes, const BoundBatch& batch) {
  routes_ = &routes;
  batch_ = &batch;
  begin_ = end_ = 0;
  features_.resize(routes.schedule->features.size());
  for (size_t f = 0; f < features_.size(); ++f) {
    features_[f] = {.first_id = batch.range_of(f).first_id};
  }
}

void MicroBatch::advance(std::span<const int64_t> quotas) {
  done_ = features_;
  int64_t width = end_ == 0 ? kWhole : end_ - begin_;
  begin_ = end_;
  if (begin_ > 0 && begin_ % (2 * width) == 0) width *= 2;  // The last may have held a long bag.
  for (;; width /= 2) {
    end_ = begin_ + width;
    const bool divisible = cut_features();
    streams_.assign(routes_->streams.size(), {});
    owners_.clear();
    first_owners_.resize(routes_->asks.size());
    for (size_t a = 0; a < routes_->asks.size(); ++a) {
      if (routes_->asks[a].is_routed) route(a);
    }
    lay_out_messages();
    if (!divisible || fits(quotas)) return;
  }
}

bool MicroBatch::cut_features() {
  const BagLengths lengths(batch_->batch());
  bool divisible = false;
  for (size_t f = 0; f < features_.size(); ++f) {
    const KeyRange& range = batch_->range_of(f);
    FeaturePart& part = features_[f];
    const auto end = static_cast<int64_t>(static_cast<__int128>(range.bags) * end_ / kWhole);
    part.begin = done_[f].begin + done_[f].bags;
    part.first_bag = range.first_bag + part.begin;
    part.bags = end - part.begin;
    part.first_id = done_[f].first_id + done_[f].ids;
    part.ids = end == range.bags ? range.first_id + range.ids - part.first_id
                                 : lengths.sum(part.first_bag, part.first_bag + part.bags);
    divisible |= part.bags > 1;
  }
  return divisible;
}

void MicroBatch::route(size_t ask_index) {
  const Ask& ask = routes_->asks[ask_index];
  const FeaturePart& part = features_[ask.feature];
  const ResidentColumns& table = ask.stripe->resident;
  first_owners_[ask_index] = owners_.size();
  owners_.resize(owners_.size() + part.ids);
  int32_t* owner = owners_.data() + first_owners_[ask_index];
  // A routed ask's streams are its own, and lie together.
  StreamPart* streams = &streams_[routes_->legs[ask.first_leg].stream];
  for_each_index(batch_->batch().values.slice_rows(part.first_id, part.ids), [&](int64_t id) {
    int64_t row = id >= 0 && id < table.id_count ? id : kPrunedId;
    if (table.remapping && row != kPrunedId) row = index_at(*table.remapping, id);
    if (row == kPrunedId) {
      *owner++ = -1;
      return;
    }
    const int32_t leg =
        ask.segment_legs[&find_segment(table.segments, row) - table.segments.data()];
    *owner++ = leg;
    ++streams[leg].ids;
  });
}

void MicroBatch::lay_out_messages() {
  const Routes& routes = *routes_;
  const bool same_batch = routes.options.same_batch;
  const size_t ranks = routes.options.world_size;
  heads_.assign(ranks, {.id_bytes = element_bytes(batch_->batch().values.type)});
  for (const bool weighted : {true, false}) {
    for (size_t s = 0; s < streams_.size(); ++s) {
      const Stream& stream = routes.streams[s];
      if (stream.has_weights != weighted) continue;
      MessageHead& head = heads_[stream.rank];
      const FeaturePart& part = features_[stream.feature];
      streams_[s] = {head.bags, head.ids, stream.is_routed ? streams_[s].ids : part.ids};
      head.bags += part.bags;
      head.ids += streams_[s].ids;
      if (weighted) head.weights = head.ids;
    }
  }

  legs_.resize(routes.legs.size());
  answer_bytes_.assign(ranks + 1, 0);
  load_bytes_.assign(ranks, 0);
  for (const Ask& ask : routes.asks) {
    const bool shared = same_batch && ask.is_partial;
    int64_t bytes = 0;
    for (size_t l = ask.first_leg; l < ask.first_leg + ask.legs; ++l) {
      const Leg& leg = routes.legs[l];
      const size_t region = shared ? shared_region() : leg.rank;
      const int64_t rows =
          ask.is_sequence() ? streams_[leg.stream].ids : features_[ask.feature].bags;
      legs_[l] = {region, answer_bytes_[region], rows};
      bytes = round_up(rows * ask.answer_row_bytes, kAnswerAlignment);
      if (!shared) answer_bytes_[region] += bytes;
      load_bytes_[leg.rank] += bytes;
      if (rows > 0 && !same_batch) ++heads_[leg.rank].questions;
    }
    if (shared) answer_bytes_[shared_region()] += bytes;
  }
}

bool MicroBatch::fits(std::span<const int64_t> quotas) const {
  for (size_t rank = 0; rank < heads_.size(); ++rank) {
    if (load_bytes_[rank] + heads_[rank].size_bytes() > quotas[rank]) return false;
  }
  return true;
}

std::span<const int32_t> MicroBatch::owners(size_t ask) const {
  return std::span(owners_).subspan(first_owners_[ask], features_[routes_->asks[ask].feature].ids);
}

}  // namespace shardwright
