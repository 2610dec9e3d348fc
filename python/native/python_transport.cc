#include "shardwright/python/native/python_transport.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <optional>
#include <string>

#include "shardwright/comm/round.h"
#include "shardwright/comm/sockets.h"
#include "shardwright/core/error.h"
#include "shardwright/python/native/arrays.h"
#include "shardwright/python/native/python_calls.h"

namespace shardwright::python {
namespace {

namespace nb = nanobind;

// PyTorch has no read-only tensors, but does not write to what it sends or copies from.
nb::object lend(const TensorView& view) {
  return to_capsule({{const_cast<std::byte*>(view.data), view.type, view.dims, view.sizes,
                      view.strides, view.device}});
}

class PythonTransport final : public Transport {
 public:
  explicit PythonTransport(nb::handle transport)
      : transport_(share(nb::borrow(transport))),
        rank_(nb::cast<int>(transport.attr("rank"))),
        world_size_(nb::cast<int>(transport.attr("world_size"))) {
    survive_lost_connections();
    if (const auto index = nb::cast<std::optional<int>>(transport.attr("cuda_index"))) {
      device_ = {DeviceType::kCuda, *index};
    }
  }

  int rank() const override { return rank_; }
  int world_size() const override { return world_size_; }
  DeviceId device() const override { return device_; }
  bool joins_processes() const override { return true; }

  void exchange(std::span<const Bytes> send, std::span<const MutableBytes> receive,
                Deadline deadline) override {
    if (!send[rank_].empty()) copy(as_vector(send[rank_]), as_vector(receive[rank_]));
    bool moves = false;
    for (int peer = 0; peer < world_size_; ++peer) {
      moves |= peer != rank_ && !(send[peer].empty() && receive[peer].empty());
    }
    if (!moves) return;
    const InPython python;
    const double seconds = std::chrono::duration<double>(deadline - Deadline::clock::now()).count();
    const nb::object failure = transport_->attr("exchange")(pieces(send), pieces(receive), seconds);
    if (!failure.is_none()) throw Error(ErrorKind::kUnavailable, nb::cast<std::string>(failure));
  }

  void give_up() noexcept override {
    error_of([&] { call_python([&] { transport_->attr("give_up")(); }); });
  }

  Memory allocate(int64_t bytes) override {
    if (device_.type == DeviceType::kCpu) return Transport::allocate(bytes);
    const auto array = call_python([&] {
      return std::make_shared<nb::ndarray<>>(
          nb::cast<nb::ndarray<>>(transport_->attr("allocate")(bytes)));
    });
    return {array, static_cast<std::byte*>(array->data())};
  }

  void copy(const TensorView& from, const MutableTensorView& to) override {
    if (device_.type == DeviceType::kCpu) return Transport::copy(from, to);
    call_python([&] { transport_->attr("copy")(lend(from), lend(to)); });
  }

 private:
  template <typename Byte>
  BasicTensorView<Byte> as_vector(std::span<Byte> bytes) const {
    auto view = BasicTensorView<Byte>::vector(bytes.data(), ScalarType::kUInt8, std::ssize(bytes));
    view.device = device_;
    return view;
  }

  template <typename Piece>
  nb::list pieces(std::span<const Piece> each) const {
    nb::list list;
    for (int peer = 0; peer < world_size_; ++peer) {
      list.append(peer == rank_ || each[peer].empty() ? nb::none() : lend(as_vector(each[peer])));
    }
    return list;
  }

  const SharedObject transport_;
  const int rank_;
  const int world_size_;
  DeviceId device_;
};

}  // namespace

std::shared_ptr<Transport> make_transport(nb::handle transport) {
  return std::make_shared<PythonTransport>(transport);
}

}  // namespace shardwright::python
