// Building and rearranging batches in host memory. Every function checks its input and leaves it
// unchanged. A result may share memory with an input, so an input that does not own its memory must
// outlive it.

#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardwright/core/batch.h"

namespace shardwright {

// The bags of one key.
struct KeyBags {
  std::string key;
  std::vector<std::vector<int64_t>> bags;
  std::vector<std::vector<float>> weights;  // Shaped as `bags`. Empty: 1, if other keys have any.
};

// make_batch({{"history", {{1, 5}, {}}}, {"movie", {{3}, {4}}}}). If the keys have different
// numbers of bags, the batch has stride_per_key, and is ready for broadcast_requests().
Batch make_batch(const std::vector<KeyBags>& keys);

// Throws if the batch lacks the key.
size_t find_key(const Batch& batch, std::string_view key);

// The keys at `indices`, in that order. Copies the ids unless the keys are consecutive.
Batch permute_keys(const Batch& batch, std::span<const size_t> indices);

// A batch of that one key. Shares the ids.
Batch select_key(const Batch& batch, std::string_view key);

// Consecutive groups of keys, of the given sizes, which must cover the batch. Shares the ids.
std::vector<Batch> split_keys(const Batch& batch, std::span<const size_t> key_counts);

// The samples of all the batches, one batch after another, under the first one's key order. All
// must have the same keys, and all or none weights. Bags that samples share stay shared.
Batch concat_batches(std::span<const Batch> batches);

// Marks features that are the same for every candidate of a request, so that they are looked up
// once. In `batch`, each of `request_keys` has one bag per request, and every other key has one per
// candidate; request r has candidate_counts[r] candidates, which may be none. Shares the ids.
Batch broadcast_requests(Batch batch, std::span<const std::string> request_keys,
                         std::span<const int64_t> candidate_counts);

// The same samples with a bag of its own for each, and no inverse indices.
Batch expand_batch(const Batch& batch);

}  // namespace shardwright
