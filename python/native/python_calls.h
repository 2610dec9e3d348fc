// Calls from the engine's threads into Python.

#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <shared_mutex>

namespace shardwright::python {

// Holds the GIL, of an interpreter that stays alive meanwhile. Throws if it is shutting down.
class InPython {
 public:
  InPython();

 private:
  const std::shared_lock<std::shared_mutex> lock_;
  std::optional<nanobind::gil_scoped_acquire> gil_;
};

// Waits for the calls under way, and makes later ones fail without entering Python. Call it without
// the GIL, before the interpreter shuts down.
void close_calls();

// Throws the Error of the same kind, or for an exception that is not ours, kUnavailable.
[[noreturn]] void rethrow_as_error(const nanobind::python_error& error);

// Runs `body` with the GIL. What Python raises becomes an Error, which other ranks can be told.
template <typename Body>
auto call_python(const Body& body) {
  const InPython python;
  try {
    return body();
  } catch (const nanobind::python_error& error) {
    rethrow_as_error(error);
  }
}

// May be copied and dropped without the GIL.
using SharedObject = std::shared_ptr<const nanobind::object>;
SharedObject share(nanobind::object object);

}  // namespace shardwright::python
