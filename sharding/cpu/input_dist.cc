#include "shardwright/sharding/cpu/input_dist.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "shardwright/core/digest.h"

namespace shardwright {

void InputDist::start() {
  begin_ = end_ = 0;
  features_.resize(plan_.features.size());
  for (size_t f = 0; f < features_.size(); ++f) {
    features_[f] = {.first_id = batch_.range_of(f).first_id};
  }
}

MicroBatch InputDist::next(const ShardClient& client) {
  const auto fits = [&] {
    for (int rank = 0; rank < std::ssize(sizes_); ++rank) {
      const MessageSize& size = sizes_[rank];
      const int64_t request_bytes =
          plan_.caller.same_batch ? 0 : size.lookups * client.label_bytes() + size.array_bytes;
      if (request_bytes + size.response_bytes > client.room_bytes(rank)) return false;
    }
    return true;
  };
  // Stored rows are exact, and whether a result is rounded must not depend on its batch.
  const bool rounds_responses =
      plan_.caller.wire_dtype.value_or(ScalarType::kFloat32) != ScalarType::kFloat32;
  done_ = features_;
  int64_t width = end_ == 0 ? kWhole : end_ - begin_;
  begin_ = end_;
  if (begin_ > 0 && begin_ % (2 * width) == 0) width *= 2;  // The last may have held a long bag.
  for (;; width /= 2) {
    end_ = begin_ + width;
    const bool is_divisible = cut_features();
    measure_routes(client.carries_stored_rows() && !rounds_responses);
    lay_out_messages();
    if (!is_divisible || fits()) break;
  }

  allocate_messages(client);
  for (const OutputLookup& output : plan_.outputs) {
    if (!output.routing().is_bucketized) {
      for (const ShardRoute& route : output.routes) write_whole(route);
    } else if (output.routing().id_type == ScalarType::kInt64) {
      write_bucketized<int64_t>(output);
    } else {
      write_bucketized<int32_t>(output);
    }
  }
  return {messages_, end_ == kWhole, plan_.caller.same_batch && begin_ == 0 ? digest() : 0};
}

bool InputDist::cut_features() {
  const BagLengths lengths(batch_.batch());
  bool is_divisible = false;
  for (size_t f = 0; f < features_.size(); ++f) {
    const KeyRange& range = batch_.range_of(f);
    Bags& part = features_[f];
    const auto end = static_cast<int64_t>(static_cast<__int128>(range.bags) * end_ / kWhole);
    part.begin = done_[f].begin + done_[f].bags;
    part.first_bag = range.first_bag + part.begin;
    part.bags = end - part.begin;
    part.first_id = done_[f].first_id + done_[f].ids;
    part.ids = end == range.bags ? range.first_id + range.ids - part.first_id
                                 : lengths.sum(part.first_bag, part.first_bag + part.bags);
    is_divisible |= part.bags > 1;
  }
  return is_divisible;
}

void InputDist::measure_routes(bool may_get_stored_rows) {
  const BagLengths lengths(batch_.batch());
  sent_.resize(plan_.sent.size());
  for (const ShardRoute* route : plan_.sent) {
    Bags source = features_[route->feature];
    if (route->shares > 1) {
      const int64_t skipped = route->first_bag_of(source.bags);
      source.bags = route->end_bag_of(source.bags) - skipped;
      source.first_id += lengths.sum(source.first_bag, source.first_bag + skipped);
      source.begin += skipped;
      source.first_bag += skipped;
      source.ids = lengths.sum(source.first_bag, source.first_bag + source.bags);
    }
    // A bag that samples share would be pooled again for each.
    const bool gets_stored_rows = may_get_stored_rows && !batch_.is_expanded(route->feature) &&
                                  route->routing.suits_stored_rows(static_cast<double>(source.bags),
                                                                   static_cast<double>(source.ids));
    sent_[route->sent_index] = {source, source.ids, gets_stored_rows};
  }
  owners_.clear();
  for (const OutputLookup& output : plan_.outputs) {
    if (output.routing().is_bucketized) bucketize(output);
  }
}

void InputDist::bucketize(const OutputLookup& output) {
  const Bags& source = features_[output.feature];
  const TableShards& table = *output.table;
  sent_[output.routes.front().sent_index].first_owner = owners_.size();
  owners_.resize(owners_.size() + source.ids);
  int32_t* owner = owners_.data() + owners_.size() - source.ids;
  const int32_t without_row = output.routing().is_sequence() ? table.set_of_row(0) : -1;
  std::vector<int64_t> counts(output.routes.size() + 1);
  for_each_index(batch_.batch().values.slice_rows(source.first_id, source.ids), [&](int64_t id) {
    *owner = table.ids.contains(id) ? table.set_of_row(id) : without_row;
    ++counts[*owner++ + 1];
  });
  for (const ShardRoute& route : output.routes) {
    sent_[route.sent_index].ids = counts[route.key.set + 1];
  }
}

std::span<const int32_t> InputDist::owners(const OutputLookup& output) const {
  const Sent& first = sent(output.routes.front());
  return std::span(owners_).subspan(first.first_owner, first.source.ids);
}

void InputDist::lay_out_messages() {
  sizes_.assign(plan_.map->world_size, {});
  lookups_.clear();
  for (const ShardRoute* route : plan_.sent) {
    if (response_rows(*route) == 0) continue;
    Sent& part = sent_[route->sent_index];
    MessageSize& size = sizes_[route->set().rank];
    if (size.lookups++ == 0) size.first_lookup = lookups_.size();
    const ShardRouting form = routing(*route);
    lookups_.push_back({route->key, part.source.bags, part.ids});
    lookups_.back().key.response_type = form.response_type;
    part.request_at = size.array_bytes;
    part.response_at = round_up(size.response_bytes, kResponseAlignment);
    size.array_bytes += form.request_bytes(part.source.bags, part.ids);
    size.response_bytes = part.response_at + form.response_bytes(part.source.bags, part.ids);
  }
}

void InputDist::allocate_messages(const ShardClient& client) {
  const int64_t label_bytes = client.label_bytes();
  requests_.lay_out(sizes_.size(), [&](size_t rank) -> int64_t {
    // Under same_batch every rank makes its own request.
    if (plan_.caller.same_batch && std::cmp_not_equal(rank, *plan_.caller.rank)) return 0;
    return sizes_[rank].lookups * label_bytes + sizes_[rank].array_bytes;
  });
  lent_.assign(sizes_.size(), nullptr);
  for (int rank = 0; rank < std::ssize(sizes_); ++rank) {
    const int64_t bytes = sizes_[rank].response_bytes;
    if (bytes > 0) lent_[rank] = client.lend_to(rank, bytes + kRowOverreadBytes);
  }
  responses_.lay_out(sizes_.size(),
                     [&](size_t rank) { return lent_[rank] ? 0 : sizes_[rank].response_bytes; });
  messages_.clear();
  for (int rank = 0; rank < std::ssize(sizes_); ++rank) {
    const MessageSize& size = sizes_[rank];
    if (size.lookups == 0) continue;
    messages_.push_back({rank, std::span(lookups_).subspan(size.first_lookup, size.lookups),
                         requests_[rank], response_of(rank)});
  }
}

std::byte* InputDist::request_of(const ShardRoute& route) const {
  if (route.is_in_place || response_rows(route) == 0) return nullptr;
  const std::span<std::byte> request = requests_[route.set().rank];
  if (request.empty()) return nullptr;
  std::byte* const start =
      request.last(sizes_[route.set().rank].array_bytes).data() + sent(route).request_at;

  // Padding travels too, so it must not hold what the memory held before.
  const ShardRouting form = routing(route);
  const int64_t bags = sent(route).source.bags;
  const int64_t ids = sent(route).ids;
  if (ids > 0) {
    std::memset(start + form.weights_at(bags, ids) - 4, 0, 4);
    std::memset(start + form.request_bytes(bags, ids) - 4, 0, 4);
  }
  if (!form.is_sequence()) *reinterpret_cast<int64_t*>(start) = 0;
  return start;
}

void InputDist::write_whole(const ShardRoute& route) const {
  std::byte* const request = request_of(route);
  if (request == nullptr) return;
  const Batch& batch = batch_.batch();
  const ShardRouting form = routing(route);
  const Bags source = sent(route).source;
  if (!form.is_sequence()) {
    int64_t* const ends = reinterpret_cast<int64_t*>(request) + 1;
    BagLengths(batch).visit([&](const auto& length_of) {
      int64_t end = 0;
      for (int64_t bag = 0; bag < source.bags; ++bag) {
        ends[bag] = end += length_of(source.first_bag + bag);
      }
    });
  }
  const auto write_ids = [&]<typename Id>(Id* next) {
    const IdSpace space = route.table->ids;
    for_each_index(batch.values.slice_rows(source.first_id, source.ids), [&](int64_t id) {
      *next++ = static_cast<Id>(space.contains(id) ? id : kPrunedId);
    });
  };
  std::byte* const ids = request + form.ids_at(source.bags);
  if (form.id_type == ScalarType::kInt64) {
    write_ids(reinterpret_cast<int64_t*>(ids));
  } else {
    write_ids(reinterpret_cast<int32_t*>(ids));
  }
  if (!form.has_weights) return;
  copy_elements(batch.weights->slice_rows(source.first_id, source.ids),
                MutableTensorView::vector(request + form.weights_at(source.bags, source.ids),
                                          ScalarType::kFloat32, source.ids));
}

template <typename Id>
void InputDist::write_bucketized(const OutputLookup& output) const {
  struct Bucket {
    int64_t* ends = nullptr;
    Id* ids = nullptr;  // Null if the route has no request.
    float* weights = nullptr;
    int64_t count = 0;
  };
  const Batch& batch = batch_.batch();
  const ShardRouting& form = output.routing();
  const Bags source = features_[output.feature];
  std::vector<Bucket> buckets(output.routes.size());
  for (const ShardRoute& route : output.routes) {
    std::byte* const request = request_of(route);
    if (request == nullptr) continue;
    buckets[route.key.set] = {
        form.is_sequence() ? nullptr : reinterpret_cast<int64_t*>(request) + 1,
        reinterpret_cast<Id*>(request + form.ids_at(source.bags)),
        reinterpret_cast<float*>(request + form.weights_at(source.bags, sent(route).ids))};
  }

  const std::span<const int32_t> owner = owners(output);
  const TensorView ids = batch.values.slice_rows(source.first_id, source.ids);
  const IdSpace space = output.table->ids;
  const BagLengths lengths(batch);
  int64_t i = 0;
  for (int64_t bag = 0; bag < source.bags; ++bag) {
    for (const int64_t end = i + lengths[source.first_bag + bag]; i < end; ++i) {
      if (owner[i] < 0 || buckets[owner[i]].ids == nullptr) continue;
      Bucket& bucket = buckets[owner[i]];
      const int64_t id = index_at(ids, i);
      if (form.has_weights) {
        bucket.weights[bucket.count] =
            batch.weights->as<float>()[(source.first_id + i) * batch.weights->strides[0]];
      }
      bucket.ids[bucket.count++] = static_cast<Id>(space.contains(id) ? id : kPrunedId);
    }
    for (const Bucket& bucket : buckets) {
      if (bucket.ends != nullptr) bucket.ends[bag] = bucket.count;
    }
  }
}

// The order of keys and the width of integers do not matter.
uint64_t InputDist::digest() const {
  std::vector<bool> weighted(plan_.features.size());
  for (const OutputLookup& output : plan_.outputs) {
    if (output.routing().has_weights) weighted[output.feature] = true;
  }
  const Batch& batch = batch_.batch();
  Digest digest = Digest().add(plan_.digest).add(batch_.samples());
  std::vector<int64_t> words;
  const auto append = [&](int64_t word) { words.push_back(word); };
  for (size_t f = 0; f < plan_.features.size(); ++f) {
    const KeyRange& range = batch_.range_of(f);
    words.assign(1, range.bags);
    if (batch_.is_expanded(f)) {
      for_each_index(batch.inverse_indices->row(static_cast<int64_t>(batch_.key_of(f))), append);
    }
    BagLengths(batch).visit([&](const auto& length_of) {
      for (int64_t bag = 0; bag < range.bags; ++bag) append(length_of(range.first_bag + bag));
    });
    for_each_index(batch.values.slice_rows(range.first_id, range.ids), append);
    for (int64_t i = 0; weighted[f] && i < range.ids; ++i) {
      append(std::bit_cast<uint32_t>(float_at(*batch.weights, range.first_id + i)));
    }
    digest.add(std::as_bytes(std::span(words)));
  }
  return digest.value();
}

}  // namespace shardwright
