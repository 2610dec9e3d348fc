#include <algorithm>
#include <cmath>
#include <limits>
#include <string>

#include <fmt/format.h>

#include "shardwright/core/random.h"
#include "shardwright/quant/cuda/lookups.h"
#include "shardwright/quant/row_codec.h"
#include "shardwright/tests/cuda/canvas.h"
#include "shardwright/tests/cuda/kernel_checks.h"
#include "shardwright/tests/cuda/tunings.h"

namespace shardwright::cuda {
namespace {

enum class Weighting { kNone, kById, kByPosition };

constexpr int64_t kShardRows = 37;
constexpr int64_t kPositions = 33;

struct Problem {
  DataType type = DataType::kInt8;
  int64_t dim = 16;
  std::vector<int64_t> lengths = {0, 1, 2, 3, 4, 5, 0, 7, 8, 9, 31, 32, 33, 1};
  bool is_sequence = false;
  bool is_mean = false;
  Weighting weighting = Weighting::kNone;
  int remapping_bytes = 0;
  int64_t first_row = 0;    // Of the shard. The table has more rows on both sides of it.
  int64_t absent_rows = 0;  // The shard claims this many more, before those that exist.
  bool has_wide_ids = true;
  int64_t step = 1;
  ScalarType output_type = ScalarType::kFloat32;
  Arrangement arrangement = Arrangement::kAligned;
  std::vector<int64_t> first_ids;  // In place of random ones.
  bool has_extreme_rows = false;
};

// A problem's data on the GPU, and its answer by a plain loop.
class Trial {
 public:
  Trial(const Problem& problem, Random& random, Scratch& scratch)
      : problem_(problem),
        first_(problem.first_row + problem.absent_rows),
        stride_(round_up(row_bytes(problem.type, problem.dim), 16)),
        canvas_(problem.output_type, std::ssize(problem.lengths), problem.dim, problem.arrangement,
                scratch) {
    draw_rows(random);
    draw_bags(random);
    for (int64_t bag = 0; bag < std::ssize(problem.lengths); ++bag) expect_bag(bag);
    upload(scratch);
  }

  void verify() const {
    canvas_.verify(fmt::format("the bytes of {} at dim {}, as {}", problem_.type, problem_.dim,
                               problem_.output_type));
  }

  LookupTask task;

 private:
  int64_t id_count() const { return first_ + kShardRows + 3; }

  void draw_rows(Random& random) {
    rows_.assign(kShardRows * stride_, std::byte{0xff});  // The padding must not matter.
    std::vector<float> values(problem_.dim);
    for (int64_t row = 0; row < kShardRows; ++row) {
      // From scales that are the least subnormal fp16 to those near the largest.
      const float size =
          problem_.has_extreme_rows ? std::ldexp(1.3F, static_cast<int>(row) - 21) : 5;
      for (float& value : values) value = static_cast<float>(random.unit() - 0.3) * size;
      if (problem_.has_extreme_rows) values.back() = -0.0F;
      quantize_row(problem_.type, values, &rows_[row * stride_]);
    }
    for (int64_t id = 0; problem_.remapping_bytes > 0 && id < id_count(); ++id) {
      remapping_.push_back(random.between(-1, id_count() - 1));
    }
  }

  void draw_bags(Random& random) {
    for (const int64_t length : problem_.lengths) offsets_.push_back(offsets_.back() + length);
    const int64_t least = first_ - (problem_.absent_rows > 0 ? 0 : std::min<int64_t>(first_, 3));
    ids_ = problem_.first_ids;
    while (std::ssize(ids_) < offsets_.back()) {
      ids_.push_back(random.chance(0.1) ? -1 : random.between(least, id_count() - 1));
    }
    weights_.resize(problem_.weighting == Weighting::kByPosition ? kPositions
                                                                 : ids_.size() * problem_.step);
    for (float& weight : weights_) weight = static_cast<float>(4 * random.unit() - 2);
  }

  void expect_bag(int64_t bag) {
    std::vector<float> sums(problem_.dim);
    float biases = 0;
    for (int64_t i = offsets_[bag]; i < offsets_[bag + 1]; ++i) {
      if (ids_[i] < 0 || ids_[i] >= id_count()) continue;
      const int64_t row = (remapping_.empty() ? ids_[i] : remapping_[ids_[i]]) - first_;
      if (row < 0 || row >= kShardRows) continue;
      float weight = 1;
      if (problem_.weighting == Weighting::kById) weight = weights_[i * problem_.step];
      if (problem_.weighting == Weighting::kByPosition) weight = weights_[i - offsets_[bag]];
      const std::byte* stored = &rows_[row * stride_];
      const RowScale header = read_scale(problem_.type, stored);
      biases += weight * header.bias;
      for (int64_t c = 0; c < problem_.dim; ++c) {
        sums[c] = std::fma(read_code(problem_.type, stored, c), weight * header.scale, sums[c]);
      }
    }
    const auto divisor =
        static_cast<float>(problem_.is_mean ? std::max<int64_t>(problem_.lengths[bag], 1) : 1);
    for (int64_t c = 0; c < problem_.dim; ++c) canvas_.expect(bag, c, (sums[c] + biases) / divisor);
  }

  void upload(Scratch& scratch) {
    task = {.shard = {.data = scratch.upload(rows_) - problem_.absent_rows * stride_,
                      .first_row = problem_.first_row,
                      .rows = problem_.absent_rows + kShardRows,
                      .id_count = id_count(),
                      .stride_bytes = static_cast<uint32_t>(stride_),
                      .columns = static_cast<int32_t>(problem_.dim),
                      .type = problem_.type,
                      .has_wide_remapping = problem_.remapping_bytes == 8},
            .ids = upload_indices(ids_, problem_.has_wide_ids, problem_.step, scratch),
            .offsets = problem_.is_sequence ? nullptr : scratch.upload(offsets_),
            .bags = std::ssize(problem_.lengths),
            .out = canvas_.matrix(),
            .rows = std::ssize(problem_.lengths),
            .is_mean = problem_.is_mean};
    if (!remapping_.empty()) {
      task.shard.remapping =
          upload_indices(remapping_, task.shard.has_wide_remapping, 1, scratch).data;
    }
    if (problem_.weighting == Weighting::kNone) return;
    const bool by_id = problem_.weighting == Weighting::kById;
    task.weights = {scratch.upload(weights_), by_id ? problem_.step : 1};
    task.position_count = by_id ? 0 : kPositions;
  }

  Problem problem_;
  int64_t first_;  // The first row that exists.
  int64_t stride_;
  Canvas canvas_;
  std::vector<std::byte> rows_;
  std::vector<int64_t> remapping_;
  std::vector<int64_t> offsets_ = {0};
  std::vector<int64_t> ids_;
  std::vector<float> weights_;
};

// All in one call. A pooled problem's number is its output's.
Faults solve(const std::vector<Problem>& problems, Scratch& scratch) {
  Random random(problems.size());
  std::vector<Trial> trials;
  Lookups lookups;
  for (const Problem& problem : problems) {
    LookupTask task = trials.emplace_back(problem, random, scratch).task;
    if (!problem.is_sequence) task.output = static_cast<int32_t>(trials.size() - 1);
    lookups.add(task, static_cast<double>(random.between(1, 100)));
  }
  Faults* faults = no_faults(scratch);
  lookups.launch(scratch, faults);
  for (const Trial& trial : trials) trial.verify();
  return fetch(faults, 1, scratch).front();
}

void every_type_width_and_rule(Scratch& scratch) {
  constexpr std::array kOutputTypes = {ScalarType::kFloat32, ScalarType::kFloat16,
                                       ScalarType::kBFloat16};
  Random random(1);
  std::vector<Problem> problems;
  for (const DataType type : kDataTypes) {
    for (int64_t dim = 1; dim <= 260; dim += dim < 70 ? 1 : 29) {
      Problem& problem = problems.emplace_back(Problem{
          .type = type,
          .dim = dim,
          .is_sequence = random.chance(0.15),
          .remapping_bytes = random.chance(0.7) ? 0 : 4 << random.between(0, 1),
          .first_row = random.between(0, 1) * 10,
          .has_wide_ids = random.chance(0.5),
          .step = random.between(1, 2),
          .output_type = kOutputTypes[random.between(0, 2)],
          .arrangement = static_cast<Arrangement>(std::max<int64_t>(random.between(-1, 2), 0))});
      if (problem.is_sequence) problem.lengths.assign(50, 1);
      problem.is_mean = !problem.is_sequence && random.chance(0.5);
      if (!problem.is_sequence) problem.weighting = static_cast<Weighting>(random.between(0, 2));
    }
  }
  const Faults faults = solve(problems, scratch);
  require_equal(static_cast<int64_t>(faults.bad_ids + faults.malformed), 0, "the faults");
}

// Every kernel can take these, so none is left to the general one.
void plain_bags_of_every_type_width_and_length(Scratch& scratch) {
  Random random(2);
  std::vector<Problem> problems;
  for (const DataType type : kDataTypes) {
    for (const int64_t dim : {1, 3, 4, 11, 12, 13, 16, 27, 29, 64, 124, 125, 128, 129, 257}) {
      problems.push_back(
          {.type = type,
           .dim = dim,
           .is_mean = random.chance(0.5),
           .first_row = random.between(0, 1) * 10,
           .has_wide_ids = random.chance(0.5),
           .output_type = dim % 2 == 0 ? ScalarType::kFloat32 : ScalarType::kBFloat16,
           .arrangement = static_cast<Arrangement>(random.between(0, 2)),
           .has_extreme_rows = random.chance(0.5)});
    }
    std::vector<int64_t> mostly_one(301);
    for (int64_t& length : mostly_one) length = random.chance(0.9) ? 1 : random.between(0, 3);
    problems.push_back({.type = type, .dim = 3, .lengths = mostly_one, .has_extreme_rows = true});
    problems.push_back(
        {.type = type, .dim = 21, .lengths = std::vector<int64_t>(67, 1), .is_sequence = true});
    problems.push_back({.type = type, .dim = 7, .lengths = std::vector<int64_t>(200)});
    problems.push_back({.type = type, .dim = 131, .lengths = {0, 3001, 0, 1}, .is_mean = true});
  }
  require_equal(static_cast<int64_t>(solve(problems, scratch).bad_ids), 0, "the bad ids");
}

void bad_ids_are_counted_and_never_read(Scratch& scratch) {
  constexpr int64_t kLeast = std::numeric_limits<int64_t>::min();
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  const std::vector<int64_t> bad = {-2, kShardRows + 3, kMost, kLeast, (int64_t{1} << 32) + 5};
  const Faults many =
      solve({{.dim = 128, .first_ids = bad}, {.remapping_bytes = 4, .first_ids = bad}}, scratch);
  require_equal(static_cast<int64_t>(many.bad_ids), 10, "the number of bad ids");

  const Faults one = solve({{}, {.has_wide_ids = false, .first_ids = {0, 1, 2, -7}}}, scratch);
  require_equal<int64_t>({static_cast<int64_t>(one.bad_ids), one.output, one.bag, one.id},
                         {1, 1, 3, -7}, "the count, output, bag and id");
}

void ids_and_addresses_beyond_32_bits(Scratch& scratch) {
  solve({{.first_row = (int64_t{1} << 32) + 5}, {.dim = 64, .absent_rows = 5'000'000'000}},
        scratch);
}

void wide_rows_in_a_large_batch(Scratch& scratch) {
  solve(
      {{.dim = 1280, .lengths = std::vector<int64_t>(4096, 1), .output_type = ScalarType::kFloat16},
       {.type = DataType::kInt4, .dim = 65'536, .lengths = {2, 0, 5}}},
      scratch);
}

void a_bag_longer_than_its_position_weights_is_flagged(Scratch& scratch) {
  Random random(1);
  Trial trial({.weighting = Weighting::kByPosition}, random, scratch);
  trial.task.output = 0;
  trial.task.position_count = kPositions - 1;
  trial.task.weights.data = scratch.upload(std::vector<float>(kPositions - 1));
  Lookups lookups;
  lookups.add(trial.task, 1);
  Faults* faults = no_faults(scratch);
  lookups.launch(scratch, faults);
  require_equal(fetch(faults, 1, scratch).front().malformed, Faults::kLongBag, "the flag");
}

}  // namespace

std::vector<KernelCheck> lookup_checks() {
  const std::vector<KernelCheck> checks = {
      {"EveryTypeWidthAndRule", every_type_width_and_rule},
      {"PlainBagsOfEveryTypeWidthAndLength", plain_bags_of_every_type_width_and_length},
      {"BadIdsAreCountedAndNeverRead", bad_ids_are_counted_and_never_read},
      {"IdsAndAddressesBeyond32Bits", ids_and_addresses_beyond_32_bits},
      {"WideRowsInALargeBatch", wide_rows_in_a_large_batch},
      {"ABagLongerThanItsPositionWeights", a_bag_longer_than_its_position_weights_is_flagged}};
  std::vector<KernelCheck> all;
  for (const Tuning& forced : every_lookup_kernel()) {
    const std::string kernel =
        fmt::format("{}_{}x{}", *forced.kernel, forced.shape.threads, forced.shape.rows_in_flight);
    for (const auto& [name, check] : checks) {
      all.push_back({fmt::format("{}_{}", name, kernel), [forced, run = check](Scratch& scratch) {
                       const WithTuning with(forced);
                       run(scratch);
                     }});
    }
  }
  return all;
}

}  // namespace shardwright::cuda
