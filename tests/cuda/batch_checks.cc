#include <algorithm>
#include <limits>
#include <numeric>

#include "shardwright/core/random.h"
#include "shardwright/tests/cuda/kernel_checks.h"

namespace shardwright::cuda {
namespace {

using Numbers = std::vector<int64_t>;

Numbers draw(int64_t count, int64_t least, int64_t most, Random& random) {
  Numbers numbers(count);
  for (int64_t& number : numbers) number = random.between(least, most);
  return numbers;
}

Numbers offsets_of(const Numbers& lengths) {
  Numbers offsets(lengths.size() + 1);
  std::inclusive_scan(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

void lengths_become_offsets(Scratch& scratch) {
  Random random(1);
  // One block, two, more blocks than one has threads, and more bags than the most blocks take at 8.
  for (const int64_t bags : {0, 1, 1024, 1025, 140'000, 1'050'000}) {
    const bool is_wide = bags % 2 == 1;
    const Numbers lengths = draw(bags, 0, is_wide ? int64_t{1} << 33 : 9, random);
    const Numbers offsets = offsets_of(lengths);
    Faults* faults = no_faults(scratch);
    const int64_t* out = scan({.sizes = {.lengths = upload_indices(lengths, is_wide, 1, scratch),
                                         .offsets = upload_indices(offsets, is_wide, 2, scratch),
                                         .has_lengths = bags != 1025,
                                         .has_offsets = bags <= 1025,
                                         .bags = bags,
                                         .ids = offsets.back()},
                               .faults = faults},
                              scratch);
    require_equal(fetch(out, bags + 1, scratch), offsets, "the offsets");
    require_equal(fetch(faults, 1, scratch).front().malformed, 0, "the flags");
  }
}

void wrong_lengths_are_flagged_and_made_safe(Scratch& scratch) {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  constexpr int64_t kIds = 5;
  const std::vector<std::pair<Numbers, Numbers>> lengths_and_offsets = {{{2, 2, 0}, {}},
                                                                        {{2, 2, 2}, {}},
                                                                        {{3, -1, 3}, {}},
                                                                        {{kMost, kMost, 7}, {}},
                                                                        {{}, {1, 2, 3, 6}},
                                                                        {{}, {0, 4, 2, 5}},
                                                                        {{}, {0, -kMost, kMost, 5}},
                                                                        {{1, 2, 2}, {0, 2, 3, 5}}};
  for (const auto& [lengths, offsets] : lengths_and_offsets) {
    Faults* faults = no_faults(scratch);
    const Numbers out = fetch(scan({.sizes = {.lengths = upload_indices(lengths, true, 1, scratch),
                                              .offsets = upload_indices(offsets, true, 1, scratch),
                                              .has_lengths = !lengths.empty(),
                                              .has_offsets = !offsets.empty(),
                                              .bags = 3,
                                              .ids = kIds},
                                    .faults = faults},
                                   scratch),
                              4, scratch);
    require_equal(fetch(faults, 1, scratch).front().malformed, Faults::kLengths, "the flags");
    const bool is_safe = std::ranges::is_sorted(out) && out.front() == 0 && out.back() <= kIds;
    require_equal(is_safe ? 1 : 0, 1, "whether the offsets are safe");
  }
}

void inverse_indices_are_checked(Scratch& scratch) {
  for (const int64_t last : {2, 3, -1}) {
    Numbers inverse(2 * 200, 0);
    inverse[199] = 6;
    inverse.back() = last;
    Faults* faults = no_faults(scratch);
    scratch.stream().launch(CheckInverseKernel{upload_indices(inverse, false, 1, scratch), 200 * 4,
                                               scratch.upload(Numbers{7, 3}), 2, 200, faults});
    require_equal(fetch(faults, 1, scratch).front().malformed,
                  last == 2 ? 0 : Faults::kInverseIndex, "the flags");
  }
}

void ids_go_to_their_owner_in_order(Scratch& scratch) {
  constexpr int64_t kBags = 300;
  constexpr int64_t kShardRows = 1'250'000'000;
  Random random(1);
  const Numbers offsets = offsets_of(draw(kBags, 0, 6, random));
  Numbers ids = draw(offsets.back(), 0, 4 * kShardRows - 1, random);
  ids[5] = -1;
  ids[9] = 4 * kShardRows;
  const std::vector<float> weights(ids.begin(), ids.end());
  const Indices gpu_ids = upload_indices(ids, true, 1, scratch);

  for (int64_t shard = 0; shard < 4; ++shard) {
    const IdSelection selection = {scratch.upload(offsets),  kBags,
                                   4 * kShardRows,           shard * kShardRows,
                                   (shard + 1) * kShardRows, shard == 0};
    Numbers want_offsets = {0};
    Numbers want_ids;
    Numbers want_origins;
    std::vector<float> want_weights;
    for (int64_t bag = 0; bag < kBags; ++bag) {
      for (int64_t i = offsets[bag]; i < offsets[bag + 1]; ++i) {
        const bool is_stray = i == 5 || i == 9;
        if ((is_stray ? 0 : ids[i] / kShardRows) != shard) continue;
        want_ids.push_back(is_stray ? -1 : ids[i]);
        want_origins.push_back(i);
        want_weights.push_back(weights[i]);
      }
      want_offsets.push_back(std::ssize(want_ids));
    }
    const int64_t count = want_offsets.back();

    auto* counts = scratch.array<int64_t>(kBags);
    Faults* faults = no_faults(scratch);
    TaskList<CountTask> counting;
    counting.add({.selection = selection, .counts = counts, .output = 0});
    scratch.stream().launch(CountKernel{counting.upload(scratch), gpu_ids, faults});
    const PackTask task = {
        selection,
        scan({{.lengths = Indices::of(counts), .has_lengths = true, .bags = kBags, .ids = count}},
             scratch),
        scratch.array<int64_t>(kBags + 1),
        scratch.bytes(count * 8),
        scratch.array<float>(count),
        scratch.array<int64_t>(count),
        true};
    TaskList<PackTask> packing;
    packing.add(task);
    scratch.stream().launch(
        PackKernel{packing.upload(scratch), gpu_ids, {scratch.upload(weights)}});

    require_equal(fetch(task.offsets, kBags + 1, scratch), want_offsets, "the offsets");
    require_equal(fetch(reinterpret_cast<int64_t*>(task.ids), count, scratch), want_ids, "the ids");
    require_equal(fetch(task.weights, count, scratch), want_weights, "the weights");
    require_equal(fetch(task.origins, count, scratch), want_origins, "the origins");
    require_equal(fetch(faults, 1, scratch).front().id, ids[9], "the bad id");
  }
}

}  // namespace

std::vector<KernelCheck> batch_checks() {
  return {{"LengthsBecomeOffsets", lengths_become_offsets},
          {"WrongLengthsAreFlaggedAndMadeSafe", wrong_lengths_are_flagged_and_made_safe},
          {"InverseIndicesAreChecked", inverse_indices_are_checked},
          {"IdsGoToTheirOwnerInOrder", ids_go_to_their_owner_in_order}};
}

}  // namespace shardwright::cuda
