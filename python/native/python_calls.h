// Calls between Python and the engine, which may still be under way when the interpreter ends.

#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>

namespace shardwright::python {

// Holds the GIL, of an interpreter that stays alive meanwhile. Throws after close_calls().
class InPython {
 public:
  InPython();
  ~InPython();
  InPython(const InPython&) = delete;
  InPython& operator=(const InPython&) = delete;

 private:
  std::optional<nanobind::gil_scoped_acquire> gil_;
};

// Releases the GIL. After close_calls(), only the thread that called that gets it back, and any
// other sleeps until the process ends. Python would end such a thread by unwinding it, which
// aborts.
class ReleasedGil {
 public:
  ReleasedGil();
  ~ReleasedGil();
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;

 private:
  PyThreadState* const state_;
};

// Call it before the interpreter shuts down, until it returns true: no InPython is left.
bool close_calls();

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
