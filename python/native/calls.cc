// What python/shardwright/_calls.py needs to end calls early.

#include "shardwright/core/interrupt.h"
#include "shardwright/python/native/bindings.h"

namespace shardwright::python {

void bind_calls(nb::module_& module) {
  nb::class_<Interrupt>(module, "Interrupt")
      .def(nb::init<>())
      .def("request", &Interrupt::request)
      .def("run", [](const Interrupt& interrupt, nb::handle call) {
        const Interrupt::Scope scope(interrupt);
        return call();
      });
  module.def("close_calls", close_calls);
}

}  // namespace shardwright::python
