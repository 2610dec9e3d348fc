// What a model's collections share: its weights, their changes, and its stats.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "shardwright/core/error.h"
#include "shardwright/core/find_table.h"
#include "shardwright/core/interrupt.h"
#include "shardwright/python/native/arrays.h"
#include "shardwright/python/native/bindings.h"
#include "shardwright/python/native/python_weights.h"
#include "shardwright/sharding/sharded_model.h"

namespace shardwright::python {
namespace {

using Change = std::tuple<int64_t, double, int64_t>;
using MaybeText = std::optional<std::string>;

Change as_tuple(const ChangeReport& report) {
  return {report.version, report.pause_ms, report.pruned_ids};
}

// Each is a table's name, its ids and its rows.
Change apply_update(const ShardedModel& model,
                    const std::vector<std::tuple<std::string, Array, Array>>& tables) {
  const ReleasedGil released;
  std::vector<TableUpdate> updates;
  updates.reserve(tables.size());
  for (const auto& [table, ids, rows] : tables) {
    updates.push_back({table, view_of_array(ids, "ids"), view_of_array(rows, "rows")});
  }
  return as_tuple(model.apply_update(updates));
}

template <typename Source>
Change reload(const ShardedModel& model, const Source& source, const MaybeText& plan) {
  const ReleasedGil released;
  return as_tuple(model.reload(source, plan ? std::optional(plan_from(*plan)) : std::nullopt,
                               until_interrupted()));
}

std::map<std::string, int64_t> counts_of(const ServingStats& stats) {
  return {{"requests", stats.requests},
          {"failed_requests", stats.failed_requests},
          {"uncounted_requests", stats.uncounted_requests},
          {"bytes", stats.bytes},
          {"version", stats.version},
          {"updates", stats.updates},
          {"reloads", stats.reloads}};
}

auto tables_of(const ServingStats& stats) {
  std::vector<std::tuple<std::string, std::map<std::string, int64_t>>> tables(stats.tables.size());
  std::ranges::transform(stats.tables, tables.begin(), [](const TableStats& table) {
    return std::tuple(table.name,
                      std::map<std::string, int64_t>{{"requests", table.requests},
                                                     {"ids", table.ids},
                                                     {"skipped_ids", table.skipped_ids},
                                                     {"bytes", table.bytes},
                                                     {"missed_ids", table.missed_ids},
                                                     {"cache_hits", table.cache_hits},
                                                     {"cache_misses", table.cache_misses},
                                                     {"spilled_bytes", table.spilled_bytes},
                                                     {"mapped_bytes", table.mapped_bytes},
                                                     {"unchecked_bytes", table.unchecked_bytes},
                                                     {"updated_bytes", table.updated_bytes}});
  });
  return tables;
}

// ShardedModel::weights().
struct ResidentView {
  std::shared_ptr<const WeightSource> source;

  // Each tensor's name, type and shape, as in an unsplit checkpoint.
  auto specs() const {
    std::vector<std::tuple<std::string, std::string, std::vector<int64_t>>> result;
    for (const std::string& name : source->names()) {
      const TensorInfo info = *source->find(name);
      result.emplace_back(name, name_of(info.type), info.shape);
    }
    return result;
  }

  nb::object read_rows(const std::string& name, int64_t begin, int64_t count) const {
    const std::optional<TensorInfo> info = source->find(name);
    if (!info || begin < 0 || count < 0 || count > info->shape[0] - begin) {
      refuse("the model has no {} from row {} of {}", counted(count, "row"), begin,
             in_quotes(name));
    }
    const Tensor rows = info->shape.size() == 1 ? Tensor::vector(info->type, count)
                                                : Tensor::matrix(info->type, count, info->shape[1]);
    {
      const ReleasedGil released;
      source->read_rows(name, begin, count, rows.view.data);
    }
    return to_capsule(rows);
  }
};

}  // namespace

void bind_live_model(nb::module_& module) {
  using namespace nb::literals;  // NOLINT(google-build-using-namespace)
  using Live = const ShardedModel&;
  const nb::class_<Snapshot> snapshot(module, "Snapshot");
  nb::class_<ShardedModel>(module, "LiveModel")
      .def("shares_weights_with", [](Live a, Live b) { return &a.topology() == &b.topology(); })
      .def("find_table",
           [](Live model, const std::string& name) {
             const std::vector<TableRef> tables = list_tables(model.model());
             return tables[find_table(tables, name)].full_name();
           })
      .def("apply_update", apply_update)
      .def("num_embeddings",
           [](Live model) {
             std::vector<int64_t> counts;
             for (const TableRef table : list_tables(model.model()))
               counts.push_back(table.config->num_embeddings);
             return counts;
           })
      .def("reload_file", reload<std::filesystem::path>, "checkpoint"_a, "plan"_a.none())
      .def(
          "reload_weights",
          [](Live model, nb::handle weights, const MaybeText& plan) {
            return reload(model, PythonWeights(weights), plan);
          },
          "weights"_a, "plan"_a.none())
      .def("pin", &ShardedModel::pin, WithoutGil())
      .def("version", [](Live model) { return model.stats().version; })
      .def("plan", [](Live model) { return format_plan(model.plan(), model.topology()); })
      .def("stats", &ShardedModel::stats)
      .def("weights", [](Live model) { return ResidentView{model.weights()}; }, WithoutGil());

  using Stats = const ServingStats&;
  nb::class_<ServingStats>(module, "ServingStats")
      .def("since", &ServingStats::since)
      .def("counts", counts_of)
      .def("tables", tables_of)
      .def_ro("disk_reader", &ServingStats::disk_reader)
      .def_ro("direct_io", &ServingStats::direct_io)
      .def("latency_ms", [](Stats stats, double at) { return stats.latency.percentile_ms(at); })
      .def("pause_ms", [](Stats stats, double at) { return stats.pauses.percentile_ms(at); });

  nb::class_<ResidentView>(module, "ResidentWeights")
      .def("specs", &ResidentView::specs)
      .def("read_rows", &ResidentView::read_rows);
}

}  // namespace shardwright::python
