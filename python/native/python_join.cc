#include "shardwright/python/native/python_join.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "shardwright/comm/joining.h"
#include "shardwright/python/native/python_calls.h"
#include "shardwright/python/native/python_transport.h"

namespace shardwright::python {
namespace {

namespace nb = nanobind;

class PythonJoin final : public JoinBackend, public KeyValueStore {
 public:
  PythonJoin(SharedObject join, Rendezvous at) : join_(std::move(join)), at_(std::move(at)) {}

  KeyValueStore& open_store(const StoreAddress& address) override {
    call<void>("open_store", address.host, address.port, address.is_server,
               address.listening_socket);
    return *this;
  }

  void set(const std::string& key, const std::string& value) override {
    call<void>("set", key, value);
  }
  std::optional<std::string> get(const std::string& key) override {
    return call<std::optional<std::string>>("get", key);
  }
  int64_t increment(const std::string& key) override { return call<int64_t>("increment", key); }

  Backends connect(const GroupAddress& address) override {
    const auto make_cuda = [join = join_, at = at_](std::optional<int> gpu) {
      keep_nccl_on_loopback(at);
      return call_python(
          [&] { return make_transport(join->attr("make_cuda")(gpu.value_or(at.local_rank))); });
    };
    const auto connect = [&] {
      return make_transport(
          join_->attr("connect")(address.prefix, address.interface, address.address));
    };
    return {.cpu = call_python(connect), .make_cuda = make_cuda};
  }

 private:
  // Not an Error, which would pass for the join's own.
  template <typename Result, typename... Arguments>
  Result call(const char* method, const Arguments&... arguments) {
    const nb::gil_scoped_acquire gil;
    try {
      const nb::object result = join_->attr(method)(arguments...);
      if constexpr (!std::is_void_v<Result>) return nb::cast<Result>(result);
    } catch (const nb::python_error& error) {
      throw std::runtime_error(nb::str(error.value()).c_str());
    }
  }

  const SharedObject join_;
  const Rendezvous at_;
};

}  // namespace

std::shared_ptr<Communicator> join_through(nb::handle make_join,
                                           std::chrono::milliseconds timeout) {
  const Rendezvous at = rendezvous_from_environment();
  const double seconds = std::chrono::duration<double>(timeout).count();
  SharedObject join =
      call_python([&] { return share(make_join(at.rank, at.world_size, seconds)); });
  return join_with(std::make_shared<PythonJoin>(std::move(join), at), at, timeout);
}

}  // namespace shardwright::python
