// Process groups, and the command, which may become a rank of one.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <string>
#include <vector>

#include "shardwright/cli/program.h"
#include "shardwright/python/native/bindings.h"
#include "shardwright/python/native/python_calls.h"
#include "shardwright/python/native/python_join.h"
#include "shardwright/python/native/python_transport.h"

namespace shardwright::python {
namespace {

using Seconds = std::chrono::duration<double>;

// make_cuda(gpu or None) returns a transport. Without `cpu` it is called at once.
ProcessGroup make_group(nb::handle cpu, nb::handle make_cuda, double timeout_seconds) {
  Backends backends;
  if (!cpu.is_none()) backends.cpu = make_transport(cpu);
  if (cpu.is_none()) {
    backends.cuda = make_transport(make_cuda(nb::none()));
  } else if (!make_cuda.is_none()) {
    backends.make_cuda = [make = share(nb::borrow(make_cuda))](std::optional<int> gpu) {
      return call_python([&] { return make_transport((*make)(gpu)); });
    };
  }
  const auto timeout = std::chrono::round<std::chrono::milliseconds>(Seconds(timeout_seconds));
  return {std::make_shared<Communicator>(std::move(backends), timeout)};
}

int run_command(const std::vector<nb::bytes>& arguments, const std::vector<nb::bytes>& rank_program,
                const nb::bytes& serve_program, nb::handle join) {
  std::vector<const char*> texts;
  texts.reserve(arguments.size());
  for (const nb::bytes& argument : arguments) texts.push_back(argument.c_str());
  cli::RankSupport support{.join = std::bind_front(join_through, join),
                           .serve_program = serve_program.c_str()};
  for (const nb::bytes& word : rank_program) support.rank_program.emplace_back(word.c_str());
  const ReleasedGil released;
  return cli::run_program(texts, support);
}

}  // namespace

void bind_processes(nb::module_& module) {
  nb::class_<ProcessGroup>(module, "ProcessGroup")
      .def(
          "__init__",
          [](ProcessGroup* self, nb::handle cpu, nb::handle make_cuda, double timeout_seconds) {
            new (self) ProcessGroup(make_group(cpu, make_cuda, timeout_seconds));
          },
          nb::arg("cpu").none(), nb::arg("make_cuda").none(), nb::arg("timeout_seconds"));
  module.def("run_command", run_command);
}

}  // namespace shardwright::python
