#include "shardwright/sharding/cpu/output_dist.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "shardwright/core/half.h"
#include "shardwright/quant/cpu/pool_rows.h"
#include "shardwright/sharding/cpu/work_partitioner.h"

namespace shardwright {
namespace {

// Sums of answer rows, done by the lookup kernel, to which they are rows of a float table.
class RowSums {
 public:
  void start(ScalarType from, ScalarType to, int64_t columns) {
    run_ = {.type = from == ScalarType::kFloat16 ? DataType::kFp16 : DataType::kFp32,
            .output_type = to,
            .column_end = static_cast<int32_t>(columns)};
  }

  void add_term(const std::byte* row) { rows_.push_back(row); }

  // Of the terms since the last one. It is only certain to be written after flush().
  void end_sum(std::byte* out, float divisor) {
    sums_.push_back({out, static_cast<int32_t>(rows_.size()), divisor});
    if (rows_.size() + sums_.size() >= kWindow) flush();
  }

  void flush() {
    if (sums_.empty()) return;
    run_.bag_count = static_cast<int32_t>(sums_.size());
    rows_.resize(rows_.size() + kRowLookahead, sums_.back().out);
    sums_.resize(sums_.size() + kBagLookahead, sums_.back());
    run_.rows = rows_.data();
    run_.bags = sums_.data();
    pool_rows(std::span(&run_, 1));
    rows_.clear();
    sums_.clear();
  }

 private:
  static constexpr size_t kWindow = 1024;

  BagRun run_ = {};
  std::vector<const std::byte*> rows_;
  std::vector<BagSlot> sums_;
};

// One thread's part of the work. An "item" is a bag of the piece or, in a sequence, an id.
class Assembler {
 public:
  Assembler(const MicroBatch& piece, const RankBuffers& answers,
            std::span<const MutableTensorView> matrices)
      : piece_(piece), answers_(answers), matrices_(matrices), lengths_(piece.batch().batch()) {}

  void run(size_t ask_index) {
    const Ask& ask = piece_.routes().asks[ask_index];
    const ScalarType output_type = matrices_.front().type;
    const bool copies = !ask.is_partial && ask.answer_type == output_type;
    find_answers(ask, !copies && ask.answer_type == ScalarType::kBFloat16);
    const bool scattered = ask.is_routed && ask.is_sequence();
    if (scattered) find_scattered_rows(ask_index);
    const auto only_row = [&](int64_t item) {
      return scattered ? scattered_rows_[item] : sources_[0] + item * stride_;
    };

    if (copies) {
      for_each_output_row(ask, [&](int64_t item, std::byte* out) {
        const std::byte* row = only_row(item);
        row != nullptr ? std::memcpy(out, row, stride_) : std::memset(out, 0, stride_);
      });
      return;
    }
    const int64_t first_bag = piece_.feature(ask.feature).first_bag;
    const bool divides = ask.is_partial && ask.pooling == Pooling::kMean;
    sums_.start(ask.answer_type, output_type, ask.stripe->resident.columns);
    for_each_output_row(ask, [&](int64_t item, std::byte* out) {
      if (ask.is_partial) {
        for (const std::byte* source : sources_) sums_.add_term(source + item * stride_);
      } else if (const std::byte* row = only_row(item)) {
        sums_.add_term(row);
      }
      const int64_t length = divides ? std::max<int64_t>(lengths_[first_bag + item], 1) : 1;
      sums_.end_sum(out, static_cast<float>(length));
    });
    sums_.flush();
  }

 private:
  // The kernel does not read bf16, so it is given a wider copy.
  void find_answers(const Ask& ask, bool widen) {
    // An all-reduce has already made one answer of the legs'.
    const size_t count = piece_.routes().options.same_batch ? 1 : ask.legs;
    const int64_t columns = ask.stripe->resident.columns;
    stride_ = ask.answer_row_bytes * (widen ? 2 : 1);
    sources_.resize(count);
    if (widen) {
      widened_.lay_out(count,
                       [&](size_t l) { return piece_.leg(ask.first_leg + l).rows * stride_; });
    }
    for (size_t l = 0; l < count; ++l) {
      const MicroBatch::LegPart& leg = piece_.leg(ask.first_leg + l);
      sources_[l] = answers_[leg.region].data() + leg.at;
      if (!widen) continue;
      const auto* narrow = reinterpret_cast<const uint16_t*>(sources_[l]);
      std::transform(narrow, narrow + leg.rows * columns,
                     reinterpret_cast<float*>(widened_[l].data()),
                     [](uint16_t half) { return bf16_to_float(half); });
      sources_[l] = widened_[l].data();
    }
  }

  // Each leg answered its ids in their order.
  void find_scattered_rows(size_t ask_index) {
    scattered_rows_.clear();
    for (const int32_t leg : piece_.owners(ask_index)) {
      scattered_rows_.push_back(leg < 0 ? nullptr : sources_[leg]);
      if (leg >= 0) sources_[leg] += stride_;
    }
  }

  // Calls write(item, out) for every place in the outputs that takes an item of the piece.
  template <typename Write>
  void for_each_output_row(const Ask& ask, const Write& write) {
    for (const Destination& to : ask.destinations) {
      const MutableTensorView& matrix = matrices_[to.matrix];
      const int64_t stride = matrix.strides[0] * element_bytes(matrix.type);
      for_each_run(ask, [&](int64_t item, int64_t row, int64_t count) {
        std::byte* out = matrix.data + to.offset_bytes + row * stride;
        for (int64_t i = 0; i < count; ++i) write(item + i, out + i * stride);
      });
    }
  }

  // Calls use(first item, first output row, count).
  template <typename Use>
  void for_each_run(const Ask& ask, const Use& use) {
    const BoundBatch& batch = piece_.batch();
    const MicroBatch::FeaturePart& part = piece_.feature(ask.feature);
    const KeyRange& range = batch.range_of(ask.feature);
    if (!batch.is_expanded(ask.feature)) {
      if (ask.is_sequence()) return use(0, part.first_id - range.first_id, part.ids);
      return use(0, part.begin, part.bags);
    }
    if (ask.is_sequence()) {
      first_ids_.assign(1, 0);
      for (int64_t bag = 0; bag < part.bags; ++bag) {
        first_ids_.push_back(first_ids_.back() + lengths_[part.first_bag + bag]);
      }
    }
    const auto key = static_cast<int64_t>(batch.key_of(ask.feature));
    int64_t row = 0;
    for_each_index(batch.batch().inverse_indices->row(key), [&](int64_t bag) {
      const int64_t rows = ask.is_sequence() ? lengths_[range.first_bag + bag] : 1;
      if (const int64_t own = bag - part.begin; own >= 0 && own < part.bags) {
        use(ask.is_sequence() ? first_ids_[own] : own, row, rows);
      }
      row += rows;
    });
  }

  const MicroBatch& piece_;
  const RankBuffers& answers_;
  const std::span<const MutableTensorView> matrices_;
  const BagLengths lengths_;

  std::vector<const std::byte*> sources_;  // The answer of each leg of the current ask.
  int64_t stride_ = 0;
  std::vector<const std::byte*> scattered_rows_;  // By id. Null for one that adds nothing.
  std::vector<int64_t> first_ids_;                // By bag.
  RankBuffers widened_;
  RowSums sums_;
};

}  // namespace

void assemble(const MicroBatch& piece, const RankBuffers& answers,
              std::span<const MutableTensorView> matrices, Executor& executor) {
  const std::vector<Ask>& asks = piece.routes().asks;
  if (asks.empty()) return;
  WorkPartitioner costs;
  for (const Ask& ask : asks) {
    int64_t rows = piece.batch().is_expanded(ask.feature) ? piece.batch().samples() : 0;
    for (size_t l = 0; l < ask.legs; ++l) rows += piece.leg(ask.first_leg + l).rows;
    costs.add(static_cast<double>(rows) * row_cost_ns(ask.answer_row_bytes));
  }
  const int64_t tasks = costs.count_tasks(executor.concurrency());
  executor.parallel_for(tasks, [&](int64_t task) {
    Assembler assembler(piece, answers, matrices);
    // An ask is not divided: it goes to the task in which it starts.
    costs.for_each_part(task, tasks, [&](size_t ask, double from, double /*to*/) {
      if (from == 0) assembler.run(ask);
    });
  });
}

}  // namespace shardwright
