#include "shardwright/python/native/python_calls.h"

#include <unistd.h>

#include <atomic>
#include <utility>

#include "shardwright/core/error.h"
#include "shardwright/core/fork.h"

namespace shardwright::python {
namespace {

namespace nb = nanobind;

std::atomic<int> calls_under_way = 0;
std::atomic<bool> closed = false;
thread_local bool is_closer = false;
thread_local int own_calls = 0;

}  // namespace

InPython::InPython() {
  static const ForkHandler kInChild([] { calls_under_way = own_calls; });
  ++calls_under_way;
  if (closed) {
    --calls_under_way;
    fail(ErrorKind::kUnavailable, "Python is shutting down");
  }
  ++own_calls;
  gil_.emplace();
}

InPython::~InPython() {
  gil_.reset();
  --own_calls;
  --calls_under_way;
}

ReleasedGil::ReleasedGil() : state_(PyEval_SaveThread()) {}

ReleasedGil::~ReleasedGil() {
  while (closed && !is_closer && own_calls == 0) pause();
  PyEval_RestoreThread(state_);
}

bool close_calls() {
  is_closer = true;
  closed = true;
  return calls_under_way == 0;
}

void rethrow_as_error(const nb::python_error& error) {
  const nb::object invalid = nb::module_::import_("shardwright._errors").attr("InvalidInputError");
  throw Error(error.matches(invalid) ? ErrorKind::kInvalidInput : ErrorKind::kUnavailable,
              nb::str(error.value()).c_str());
}

SharedObject share(nb::object object) {
  return {new nb::object(std::move(object)), [](const nb::object* last) {
            const nb::gil_scoped_acquire gil;
            delete last;
          }};
}

}  // namespace shardwright::python
