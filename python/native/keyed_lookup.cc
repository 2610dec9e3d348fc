// The whole of a collection's forward on the CPU, for the usual batch, in one call.

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "shardwright/python/native/bindings.h"
#include "shardwright/python/native/tensor_exchange.h"
#include "shardwright/sharding/sharded_model.h"

namespace shardwright::python {
namespace {

// Ids and bags. That is at most some tens of microseconds, and a thread that gives the GIL up may
// wait 5 ms to get it back.
constexpr int64_t kMostEntriesUnderGil = 2048;

// The batch of the last call, whose keys the next one most likely has too.
struct KnownKeys {
  nb::tuple strings;
  Batch batch;

  // Lists can be changed in place, so each string is compared, mostly by its address.
  bool are(const nb::list& keys) const {
    if (keys.size() != strings.size()) return false;
    for (size_t k = 0; k < keys.size(); ++k) {
      PyObject* const given = PyList_GetItem(keys.ptr(), static_cast<Py_ssize_t>(k));
      PyObject* const known = PyTuple_GetItem(strings.ptr(), static_cast<Py_ssize_t>(k));
      if (given != known && !(PyUnicode_Check(given) && PyUnicode_Compare(given, known) == 0))
        return false;
    }
    return true;
  }
};

// Calls take `known_` while they have the GIL, so any thread may call.
class KeyedLookup {
 public:
  KeyedLookup(const ShardedModel& model, nb::handle tensor_type)
      : model_(model), tensors_(tensor_type) {}

  // The pooled matrix, and the number of skipped ids. None, with nothing done, if the arguments are
  // not plain.
  nb::object pooled(nb::handle keys, nb::handle values, nb::handle lengths) {
    const std::optional<TensorView> value_view = tensors_.view_of_indices(values);
    const std::optional<TensorView> length_view = tensors_.view_of_indices(lengths);
    if (!nb::isinstance<nb::list>(keys) || !value_view || !length_view) return nb::none();
    std::unique_ptr<KnownKeys> known = std::move(known_);
    if (!known || !known->are(nb::borrow<nb::list>(keys))) {
      known = std::make_unique<KnownKeys>(nb::tuple(keys));
      if (!nb::try_cast(keys, known->batch.keys)) return nb::none();
    }
    Batch& batch = known->batch;
    batch.values = *value_view;
    batch.lengths = length_view;
    std::optional<ReleasedGil> released;
    if (batch.values.rows() + length_view->rows() > kMostEntriesUnderGil || model_.may_wait())
      released.emplace();
    Outputs outputs = model_.forward(batch);
    released.reset();
    known_ = std::move(known);
    return nb::make_tuple(tensors_.to_python(std::move(outputs.matrices.front().values)),
                          outputs.skipped_ids);
  }

 private:
  const ShardedModel& model_;
  const TensorExchange tensors_;
  std::unique_ptr<KnownKeys> known_;
};

}  // namespace

void bind_keyed_lookup(nb::module_& module) {
  nb::class_<KeyedLookup>(module, "KeyedLookup")
      .def(nb::init<const ShardedModel&, nb::handle>(), nb::keep_alive<1, 2>())
      .def("pooled", &KeyedLookup::pooled, nb::arg().none(), nb::arg().none(), nb::arg().none());
}

}  // namespace shardwright::python
