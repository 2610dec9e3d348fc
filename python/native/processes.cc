// Process groups, and the command, which may become a rank of one.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <string>
#include <vector>

#include "shardwright/cli/program.h"
#include "shardwright/comm/rendezvous.h"
#include "shardwright/python/native/bindings.h"
#include "shardwright/python/native/python_transport.h"

namespace shardwright::python {
namespace {

using Seconds = std::chrono::duration<double>;

ProcessGroup make_group(const std::vector<nb::handle>& transports, double timeout_seconds) {
  Backends backends;
  for (const nb::handle object : transports) {
    const std::shared_ptr<Transport> transport = make_transport(object);
    (transport->device().type == DeviceType::kCpu ? backends.cpu : backends.cuda) = transport;
  }
  const auto timeout = std::chrono::round<std::chrono::milliseconds>(Seconds(timeout_seconds));
  return {std::make_shared<Communicator>(std::move(backends), timeout)};
}

std::shared_ptr<Communicator> join_through(nb::handle join, std::chrono::milliseconds timeout) {
  const Rendezvous at = rendezvous_from_environment();
  const nb::gil_scoped_acquire gil;
  nb::dict fields;
  fields["rank"] = at.rank;
  fields["local_rank"] = at.local_rank;
  fields["world_size"] = at.world_size;
  fields["master_address"] = at.master_address;
  fields["master_port"] = at.master_port;
  fields["launcher_hosts_store"] = at.launcher_hosts_store;
  fields["attempt"] = at.attempt;
  fields["listening_socket"] = at.listening_socket;
  const nb::object group = join(fields, Seconds(timeout).count());
  if (nb::isinstance<nb::str>(group))
    throw Error(ErrorKind::kUnavailable, nb::cast<std::string>(group));
  return nb::cast<const ProcessGroup&>(group).communicator;
}

int run_command(const std::vector<nb::bytes>& arguments, const std::vector<nb::bytes>& rank_program,
                nb::handle join) {
  std::vector<const char*> texts;
  texts.reserve(arguments.size());
  for (const nb::bytes& argument : arguments) texts.push_back(argument.c_str());
  cli::RankSupport support{.join = std::bind_front(join_through, join)};
  for (const nb::bytes& word : rank_program) support.rank_program.emplace_back(word.c_str());
  const nb::gil_scoped_release released;
  return cli::run_program(texts, support);
}

}  // namespace

void bind_processes(nb::module_& module) {
  nb::class_<ProcessGroup>(module, "ProcessGroup")
      .def("__init__", [](ProcessGroup* self, const std::vector<nb::handle>& transports,
                          double timeout_seconds) {
        new (self) ProcessGroup(make_group(transports, timeout_seconds));
      });
  module.def("close_transports", close_transports, WithoutGil());
  module.def("run_command", run_command);
}

}  // namespace shardwright::python
