#include <nanobind/stl/vector.h>

#include <cstring>
#include <new>
#include <string>
#include <system_error>
#include <vector>

#include "shardwright/core/error.h"
#include "shardwright/python/native/bindings.h"

namespace shardwright::python {
namespace {

const char* exception_name(ErrorKind kind) {
  if (kind == ErrorKind::kInvalidInput) return "InvalidInputError";
  if (kind == ErrorKind::kNoPlan) return "NoPlanError";
  return kind == ErrorKind::kUnavailable ? "UnavailableError" : "Error";
}

void raise(const char* type_name, const char* text) {
  // A message may quote a file's bytes, which need not be UTF-8.
  const nb::object message = nb::steal(
      PyUnicode_DecodeUTF8(text, static_cast<Py_ssize_t>(std::strlen(text)), "backslashreplace"));
  const nb::object type = nb::module_::import_("shardwright._errors").attr(type_name);
  PyErr_SetObject(type.ptr(), message.ptr());
}

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    raise(exception_name(error.kind()), error.what());
  } catch (const std::bad_alloc&) {
    raise("OutOfMemoryError", "out of memory");
  } catch (const std::system_error& error) {
    raise("UnavailableError", error.what());
  } catch (const std::exception& error) {
    raise("Error", error.what());
  }
}

}  // namespace
}  // namespace shardwright::python

NB_MODULE(_native, module) {  // NOLINT
  namespace python = shardwright::python;
  nanobind::set_leak_warnings(false);  // A model may well live until the interpreter exits.
  nanobind::register_exception_translator(python::translate);
  python::bind_calls(module);
  python::bind_names(module);
  python::bind_planning(module);
  python::bind_capacity(module);
  python::bind_engine(module);
  python::bind_profiling(module);
  python::bind_live_model(module);
  python::bind_keyed_lookup(module);
  python::bind_checkpoints(module);
  python::bind_packages(module);
  python::bind_processes(module);
}
