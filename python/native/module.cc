#include <nanobind/stl/vector.h>

#include <cstring>
#include <string>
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

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    // A message may quote a file's bytes, which need not be UTF-8.
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(
        error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "backslashreplace"));
    const nb::object type =
        nb::module_::import_("shardwright._errors").attr(exception_name(error.kind()));
    PyErr_SetObject(type.ptr(), message.ptr());
  }
}

}  // namespace
}  // namespace shardwright::python

NB_MODULE(_native, module) {  // NOLINT
  namespace python = shardwright::python;
  nanobind::set_leak_warnings(false);  // A model may well live until the interpreter exits.
  nanobind::register_exception_translator(python::translate);
  python::bind_planning(module);
  python::bind_engine(module);
  python::bind_live_model(module);
  python::bind_checkpoints(module);
  python::bind_processes(module);
}
