// What `profile` measures of the ids in a batch.

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <utility>
#include <vector>

#include "shardwright/core/batch_shape.h"
#include "shardwright/planner/skew.h"
#include "shardwright/python/native/bindings.h"

namespace shardwright::python {
namespace {

using Growth = std::vector<std::pair<int64_t, int64_t>>;

struct IdCounter {
  std::map<std::string, DistinctIds> keys;

  void add(const Batch& batch) {
    const BatchShape shape = measure_batch(batch);
    for (size_t k = 0; k < shape.keys.size(); ++k) {
      keys[batch.keys[k]].add(batch.values.slice_rows(shape.keys[k].first_id, shape.keys[k].ids));
    }
  }

  std::map<std::string, Growth> growth() const {
    std::map<std::string, Growth> result;
    for (const auto& [key, counter] : keys) {
      for (const auto& [ids, distinct] : counter.growth()) result[key].emplace_back(ids, distinct);
    }
    return result;
  }
};

double fit(const Growth& growth, int64_t rows) {
  if (growth.empty()) refuse("a profile's distinct_ids has an empty list");
  std::vector<DistinctCount> counts;
  for (const auto& [ids, distinct] : growth) counts.push_back({ids, distinct});
  return fit_zipf_exponent(counts, rows);
}

}  // namespace

void bind_profiling(nb::module_& module) {
  nb::class_<IdCounter>(module, "IdCounter")
      .def(nb::init<>())
      .def("add", &IdCounter::add, WithoutGil())
      .def("growth", &IdCounter::growth);
  module.def("fit_zipf_exponent", fit);
}

}  // namespace shardwright::python
