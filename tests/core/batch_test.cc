#include <limits>

#include <gtest/gtest.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/core/batch_shape.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"

namespace shardwright {
namespace {

using Ints = std::vector<int64_t>;
using Names = std::vector<std::string>;

Ints ints(const TensorView& view) {
  Ints result(view.size());
  for (int64_t i = 0; i < view.size(); ++i) {
    result[i] = index_at(view, i / view.columns(), i % view.columns());
  }
  return result;
}

Batch three_keys() {
  return make_batch({{"a", {{1, 2}, {}}}, {"b", {{3}, {4}}, {{0.5}, {2}}}, {"c", {{}, {5, 6, 7}}}});
}

// Why three_keys() is refused after `spoil`.
template <typename Spoil>
std::string fault_after(const Spoil& spoil) {
  Batch batch = three_keys();
  batch.stride_per_key.clear();
  spoil(batch);
  return refusal([&] { measure_batch(batch); });
}

TEST(BatchShape, LengthsAndOffsetsMustAddUp) {
  const auto with_lengths = [](const Ints& lengths) {
    return fault_after([&](Batch& batch) { batch.lengths = view_of(lengths); });
  };
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();
  EXPECT_MENTIONS(with_lengths({2, 0, 3, -1, 0, 3}), "key 'b': bag 1 has length -1");
  EXPECT_MENTIONS(with_lengths({2, 0, 1, 1, 0, 4}), "key 'c': its bags end at id 8");
  EXPECT_MENTIONS(with_lengths({2, 0, 1, 1, 0, 2}), "bags hold 6 ids, but its values holds 7");
  EXPECT_MENTIONS(with_lengths({kHuge, kHuge, 2, 7, 0, 0}), "key 'a'");
  EXPECT_MENTIONS(with_lengths({2, 0, 1, 1, 3}), "5 bags for 3 keys");

  const auto with_offsets = [](const Ints& offsets, bool alone) {
    return fault_after([&](Batch& batch) {
      batch.offsets = view_of(offsets);
      if (alone) batch.lengths.reset();
    });
  };
  EXPECT_EQ(with_offsets({0, 2, 2, 3, 4, 4, 7}, false), "<not refused>");
  EXPECT_MENTIONS(with_offsets({0, 1, 2, 3, 4, 4, 7}, false), "offsets[1] is 1");
  EXPECT_MENTIONS(with_offsets({1, 2, 2, 3, 4, 4, 7}, true), "start at 1");
  EXPECT_MENTIONS(with_offsets({0, 2, 2, 4, 3, 4, 7}, true),
                  "key 'b': bag 1 has length -1; offsets");
  EXPECT_MENTIONS(with_offsets({}, true), "offsets is empty");
}

TEST(BatchShape, TypesAndCountsMustAgree) {
  EXPECT_MENTIONS(fault_after([](Batch& b) { b.values = *b.weights; }), "values is fp32 [7]");
  EXPECT_MENTIONS(fault_after([](Batch& b) { b.values.device.type = DeviceType::kCuda; }),
                  "on cuda");
  EXPECT_MENTIONS(fault_after([](Batch& b) { b.weights->sizes[0] = 6; }), "6 weights for 7 ids");
  EXPECT_MENTIONS(fault_after([](Batch& b) { b.lengths.reset(); }), "neither lengths nor offsets");
  EXPECT_MENTIONS(fault_after([](Batch& b) { b.stride_per_key = {1, 6, 0}; }), "key 'b'");
  EXPECT_MENTIONS(fault_after([](Batch& b) { b.stride_per_key = {1, 2, 2}; }), "key 'c'");
  EXPECT_MENTIONS(fault_after([](Batch& b) { b.stride_per_key = {3, 3}; }), "has length 2");
  const Ints inverse = {0, 1, -1};
  EXPECT_MENTIONS(fault_after([&](Batch& b) {
                    b.inverse_indices =
                        TensorView::matrix(view_of(inverse).data, ScalarType::kInt64, 3, 1);
                  }),
                  "key 'c': inverse_indices gives sample 0 bag -1");
}

TEST(BatchOps, KeysAreSelectedAndSplitWithoutCopying) {
  Batch batch = three_keys();
  batch.offsets = batch.own(Ints{0, 2, 2, 3, 4, 4, 7});
  batch.lengths.reset();
  const Batch b = select_key(batch, "b");
  EXPECT_EQ(b.values.data, batch.values.at(2));
  EXPECT_EQ(ints(*b.lengths), (Ints{1, 1}));
  EXPECT_EQ(float_at(*b.weights, 1), 2);
  const std::vector<Batch> parts = split_keys(batch, std::vector<size_t>{1, 0, 2});
  EXPECT_TRUE(parts[1].keys.empty());
  EXPECT_EQ(parts[2].keys, (Names{"b", "c"}));
  EXPECT_EQ(ints(parts[2].values), (Ints{3, 4, 5, 6, 7}));
  EXPECT_MENTIONS(refusal([&] { split_keys(batch, std::vector<size_t>{1, 1}); }), "3 keys");
  EXPECT_MENTIONS(refusal([&] { select_key(batch, "d"); }), "no key 'd'");
}

TEST(BatchOps, PermuteAndConcat) {
  const Batch permuted = permute_keys(three_keys(), std::vector<size_t>{2, 0, 1});
  EXPECT_EQ(ints(permuted.values), (Ints{5, 6, 7, 1, 2, 3, 4}));
  EXPECT_EQ(float_at(*permuted.weights, 5), 0.5);
  const Batch both = concat_batches(std::vector{three_keys(), permuted});
  EXPECT_EQ(ints(both.values), (Ints{1, 2, 1, 2, 3, 4, 3, 4, 5, 6, 7, 5, 6, 7}));
  EXPECT_EQ(ints(*both.lengths), (Ints{2, 0, 2, 0, 1, 1, 1, 1, 0, 3, 0, 3}));
  EXPECT_MENTIONS(
      refusal([&] { concat_batches(std::vector{permuted, select_key(permuted, "c")}); }),
      "batch 1 lacks key 'a'");
  EXPECT_MENTIONS(refusal([&] { permute_keys(permuted, std::vector<size_t>{3}); }), "no key 3");
}

TEST(BatchOps, RequestsAreBroadcastToTheirCandidates) {
  const Batch batch = make_batch({{"user", {{1, 2}, {9}}}, {"item", {{3}, {4}, {5}}}});
  const Batch shared = broadcast_requests(batch, Names{"user"}, Ints{0, 3});
  EXPECT_EQ(shared.values.data, batch.values.data);
  EXPECT_EQ(shared.stride_per_key, (Ints{2, 3}));
  EXPECT_EQ(ints(*shared.inverse_indices), (Ints{1, 1, 1, 0, 1, 2}));
  EXPECT_EQ(ints(expand_batch(shared).values), (Ints{9, 9, 9, 3, 4, 5}));

  const auto refused = [](const Batch& from, const Names& keys, const Ints& counts) {
    return refusal([&] { broadcast_requests(from, keys, counts); });
  };
  EXPECT_MENTIONS(refused(batch, {"user"}, {2, 2}),
                  "key 'item' has 3 bags, but needs one for each of 4 candidates");
  EXPECT_MENTIONS(refused(batch, {"user"}, {3}),
                  "key 'user' has 2 bags, but needs one for each of 1 request");
  EXPECT_MENTIONS(refused(batch, {"user"}, {4, -1}), "request 1 has -1 candidates");
  EXPECT_MENTIONS(refused(batch, {"usr"}, {1, 2}), "did you mean 'user'");
  // Both keys have two bags, and the same four could be dealt out as one and three.
  EXPECT_MENTIONS(refused(make_batch({{"user", {{1}, {2}}}, {"item", {{3}, {4}}}}), {"user"}, {3}),
                  "key 'user' has 2 bags");
}

}  // namespace
}  // namespace shardwright
