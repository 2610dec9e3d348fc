#include "shardwright/sharding/cpu/output_dist.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "shardwright/core/half.h"
#include "shardwright/sharding/cpu/row_sums.h"
#include "shardwright/sharding/cpu/work_partitioner.h"

namespace shardwright {
namespace {

// Responses that make up some rows and columns of an output: one that is final, or else all.
struct Assembly {
  const OutputLookup& output;
  std::span<const ShardRoute> routes;
};

// One thread's part of the work. An "item" is a bag that was sent or, in a sequence, an id.
class Assembler {
 public:
  Assembler(const InputDist& sent, std::span<const MutableTensorView> matrices)
      : sent_(sent), matrices_(matrices), lengths_(sent.batch().batch()) {}

  void run(const Assembly& assembly) {
    if (sent_.sent(assembly.routes.front()).gets_stored_rows) return pool_stored_rows(assembly);
    const ShardRouting& routing = assembly.routes.front().routing;
    const ScalarType output_type = matrices_.front().type;
    const bool is_sum = routing.combine == Combine::kSum;
    const bool copies = !is_sum && routing.response_type == output_type;
    find_responses(assembly.routes, !copies && routing.response_type == ScalarType::kBFloat16);
    const bool is_scattered = routing.combine == Combine::kScatter;
    if (is_scattered) find_scattered_rows(assembly.output);
    const auto only_row = [&](int64_t item) {
      return is_scattered ? scattered_rows_[item] : sources_[0] + item * stride_;
    };

    if (copies) {
      return for_each_output_row(assembly, [&](int64_t item, std::byte* out) {
        std::memcpy(out, only_row(item), stride_);
      });
    }
    const int64_t first_bag = sent_.sent(assembly.routes.front()).source.first_bag;
    const bool divides = is_sum && assembly.output.config().pooling == Pooling::kMean;
    sums_.start(routing.response_type == ScalarType::kFloat16 ? DataType::kFp16 : DataType::kFp32,
                output_type, routing.columns);
    for_each_output_row(assembly, [&](int64_t item, std::byte* out) {
      if (is_sum) {
        for (const std::byte* source : sources_) sums_.add_term(source + item * stride_);
      } else {
        sums_.add_term(only_row(item));
      }
      const int64_t length = divides ? std::max<int64_t>(lengths_[first_bag + item], 1) : 1;
      sums_.end_sum(out, static_cast<float>(length));
    });
    sums_.flush();
  }

 private:
  void pool_stored_rows(const Assembly& assembly) {
    const ShardRoute& route = assembly.routes.front();
    const ShardRouting& routing = route.routing;
    const InputDist::Bags& part = sent_.sent(route).source;
    sums_.start(assembly.output.config().type(), matrices_.front().type, routing.columns);
    const int64_t longest_bag = sent_.batch().range_of(route.feature).longest_bag;
    if (routing.is_sequence() || (longest_bag == 1 && part.ids == part.bags)) {
      const auto rows = TensorView::matrix(sent_.response(route), ScalarType::kUInt8, part.ids,
                                           routing.stored_row_bytes);
      return for_each_place(assembly, [&](int64_t /*item*/, const MutableTensorView& out) {
        sums_.convert(rows, out);
      });
    }
    const std::byte* next = nullptr;
    for_each_output_row(assembly, [&](int64_t item, std::byte* out) {
      if (item == 0) next = sent_.response(route);
      const int64_t length = lengths_[part.first_bag + item];
      for (int64_t i = 0; i < length; ++i, next += routing.stored_row_bytes) sums_.add_term(next);
      sums_.end_sum(out, routing.pooling == Pooling::kMean ? static_cast<float>(length) : 1);
    });
    sums_.flush();
  }

  // The kernel does not read bf16, so it is given a wider copy.
  void find_responses(std::span<const ShardRoute> routes, bool widens) {
    const ShardRouting& routing = routes.front().routing;
    stride_ = routing.response_row_bytes() * (widens ? 2 : 1);
    sources_.resize(routes.size());
    if (widens) {
      widened_.lay_out(routes.size(),
                       [&](size_t r) { return sent_.response_rows(routes[r]) * stride_; });
    }
    for (size_t r = 0; r < routes.size(); ++r) {
      sources_[r] = sent_.response(routes[r]);
      if (!widens) continue;
      const auto* narrow = reinterpret_cast<const uint16_t*>(sources_[r]);
      std::transform(narrow, narrow + sent_.response_rows(routes[r]) * routing.columns,
                     reinterpret_cast<float*>(widened_[r].data()),
                     [](uint16_t half) { return bf16_to_float(half); });
      sources_[r] = widened_[r].data();
    }
  }

  // Each shard returned the rows of its ids in their order.
  void find_scattered_rows(const OutputLookup& output) {
    scattered_rows_.clear();
    for (const int32_t owner : sent_.owners(output)) {
      scattered_rows_.push_back(sources_[owner]);
      sources_[owner] += stride_;
    }
  }

  // Calls write(item, out) for every place in the outputs that takes an item.
  template <typename Write>
  void for_each_output_row(const Assembly& assembly, const Write& write) {
    for_each_place(assembly, [&](int64_t item, const MutableTensorView& out) {
      const int64_t stride = out.strides[0] * element_bytes(out.type);
      for (int64_t i = 0; i < out.rows(); ++i) write(item + i, out.data + i * stride);
    });
  }

  // Calls write(first item, out) for every block of the outputs that takes consecutive items.
  template <typename Write>
  void for_each_place(const Assembly& assembly, const Write& write) {
    const ShardRoute& route = assembly.routes.front();
    for (const Destination& to : assembly.output.destinations) {
      const MutableTensorView columns = matrices_[to.matrix].slice_columns(
          to.column + route.set().column_offset, route.routing.columns);
      for_each_run(route, [&](int64_t item, int64_t row, int64_t count) {
        write(item, columns.slice_rows(row, count));
      });
    }
  }

  // Calls use(first item, first output row, count).
  template <typename Use>
  void for_each_run(const ShardRoute& route, const Use& use) {
    const BoundBatch& batch = sent_.batch();
    const InputDist::Bags& part = sent_.sent(route).source;
    const KeyRange& range = batch.range_of(route.feature);
    const bool is_sequence = route.routing.is_sequence();
    if (!batch.is_expanded(route.feature)) {
      if (is_sequence) return use(0, part.first_id - range.first_id, part.ids);
      return use(0, part.begin, part.bags);
    }
    if (is_sequence) {
      first_ids_.assign(1, 0);
      for (int64_t bag = 0; bag < part.bags; ++bag) {
        first_ids_.push_back(first_ids_.back() + lengths_[part.first_bag + bag]);
      }
    }
    const auto key = static_cast<int64_t>(batch.key_of(route.feature));
    int64_t row = 0;
    for_each_index(batch.batch().inverse_indices->row(key), [&](int64_t bag) {
      const int64_t rows = is_sequence ? lengths_[range.first_bag + bag] : 1;
      if (const int64_t own = bag - part.begin; own >= 0 && own < part.bags) {
        use(is_sequence ? first_ids_[own] : own, row, rows);
      }
      row += rows;
    });
  }

  const InputDist& sent_;
  const std::span<const MutableTensorView> matrices_;
  const BagLengths lengths_;

  std::vector<const std::byte*> sources_;  // The response of each route of the current assembly.
  int64_t stride_ = 0;
  std::vector<const std::byte*> scattered_rows_;  // By id.
  std::vector<int64_t> first_ids_;                // By bag.
  RankBuffers widened_;
  RowSums sums_;
};

}  // namespace

void assemble(const InputDist& sent, std::span<const MutableTensorView> matrices,
              Executor& executor) {
  std::vector<Assembly> assemblies;
  WorkPartitioner costs;
  for (const OutputLookup& output : sent.plan().outputs) {
    const size_t step = output.routing().combine == Combine::kPlace ? 1 : output.routes.size();
    for (size_t first = 0; first < output.routes.size(); first += step) {
      const std::span routes = std::span(output.routes).subspan(first, step);
      if (routes.front().is_in_place) continue;
      int64_t rows = sent.batch().is_expanded(output.feature) ? sent.batch().samples() : 0;
      for (const ShardRoute& route : routes) rows += sent.response_rows(route);
      assemblies.push_back({output, routes});
      costs.add(static_cast<double>(rows) *
                row_cost_ns(routes.front().routing.response_row_bytes()));
    }
  }
  if (assemblies.empty()) return;
  const int64_t tasks = costs.count_tasks(executor.concurrency());
  executor.parallel_for(tasks, [&](int64_t task) {
    Assembler assembler(sent, matrices);
    // An assembly is not divided: it goes to the task in which it starts.
    costs.for_each_part(task, tasks, [&](size_t index, double from, double /*to*/) {
      if (from == 0) assembler.run(assemblies[index]);
    });
  });
}

}  // namespace shardwright
