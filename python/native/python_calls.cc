#include "shardwright/python/native/python_calls.h"

#include <mutex>
#include <utility>

#include "shardwright/core/error.h"

namespace shardwright::python {
namespace {

namespace nb = nanobind;

std::shared_mutex calls;  // Shared by those under way.
bool closed = false;

}  // namespace

InPython::InPython() : lock_(calls) {
  if (closed) fail(ErrorKind::kUnavailable, "Python is shutting down");
  gil_.emplace();
}

void close_calls() {
  const std::lock_guard lock(calls);
  closed = true;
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
