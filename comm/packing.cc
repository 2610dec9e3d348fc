#include "shardwright/comm/packing.h"

#include <algorithm>
#include <optional>
#include <string>

#include <fmt/format.h>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

void check_view(const TensorView& view) {
  if (view.type == ScalarType::kOther) refuse("a buffer has {}", view.type);
  if (view.rows() < 0 || view.columns() < 0 || view.strides[0] < 0 || view.strides[1] < 0) {
    refuse("a buffer of {} has a negative size or stride", describe_tensor(view));
  }
  if (view.size() > 0 && view.data == nullptr) {
    refuse("a buffer of {} has no memory", describe_tensor(view));
  }
}

std::string describe(DeviceId device) {
  return device.type == DeviceType::kCpu ? "cpu" : fmt::format("{}:{}", device.type, device.index);
}

bool same_view(const TensorView& a, const TensorView& b) {
  return a.data == b.data && a.type == b.type && a.sizes == b.sizes && a.strides == b.strides;
}

// The memory that a back end writes directly.
class WrittenRanges {
 public:
  explicit WrittenRanges(std::span<const MutableBytes> outputs) {
    for (const MutableBytes output : outputs) {
      if (!output.empty()) ranges_.push_back({address(output), address(output) + output.size()});
    }
    std::ranges::sort(ranges_, {}, &Range::begin);
    for (size_t i = 1; i < ranges_.size(); ++i) {
      if (ranges_[i].begin < ranges_[i - 1].end) refuse("two output buffers overlap");
    }
  }

  bool touch(Bytes bytes) const {
    const auto next = std::ranges::upper_bound(ranges_, address(bytes), {}, &Range::end);
    return next != ranges_.end() && next->begin < address(bytes) + bytes.size();
  }

 private:
  struct Range {
    uintptr_t begin;
    uintptr_t end;
  };
  static uintptr_t address(Bytes bytes) { return reinterpret_cast<uintptr_t>(bytes.data()); }

  std::vector<Range> ranges_;
};

}  // namespace

Packing::Packing(const Communicator& communicator, std::span<const TensorView> send,
                 std::span<const MutableTensorView> receive)
    : send_(send.size()), receive_(receive.size()) {
  std::optional<DeviceId> device;
  const auto admit = [&](const TensorView& view) {
    check_view(view);
    if (view.size() == 0 && view.device == DeviceId{}) return;  // Stands for "nothing" anywhere.
    if (device && *device != view.device) {
      refuse("buffers lie on {} and on {}; those of one call must share a device",
             describe(*device), describe(view.device));
    }
    device = view.device;
  };
  std::ranges::for_each(send, admit);
  std::ranges::for_each(receive, admit);
  if (!device) return;
  transport_ = &communicator.backend_for(*device);

  // A piece that a rank sends to where it already lies, as in an all-gather in place, stays put.
  const auto own = static_cast<size_t>(communicator.rank());
  const auto stays_put = [&](size_t i) {
    return i == own && own < send.size() && same_view(send[own], receive[own]);
  };

  for (size_t i = 0; i < receive.size(); ++i) {
    const MutableTensorView& output = receive[i];
    if (output.size() == 0 || stays_put(i)) continue;
    if (overlaps_itself(output)) {
      refuse("an output of {} with strides [{}, {}] overlaps itself", describe_tensor(output),
             output.strides[0], output.strides[1]);
    }
    if (!output.is_contiguous()) stand_ins_.push_back({allocate_like(output), output});
    receive_[i] = bytes_of(output.is_contiguous() ? output : stand_ins_.back().packed);
  }

  const WrittenRanges written(receive_);
  std::optional<size_t> previous;
  for (size_t i = 0; i < send.size(); ++i) {
    const TensorView& input = send[i];
    if (input.size() == 0 || stays_put(i)) continue;
    if (previous && same_view(send[*previous], input)) {
      send_[i] = send_[*previous];
    } else if (input.is_contiguous() && !written.touch(bytes_of(input))) {
      send_[i] = bytes_of(input);
    } else {
      const MutableTensorView packed = allocate_like(input);
      transport_->copy(input, packed);
      send_[i] = bytes_of(packed);
    }
    previous = i;
  }
}

MutableTensorView Packing::allocate_like(const TensorView& view) {
  std::byte* data = memory_.emplace_back(transport_->allocate(view.size_bytes())).get();
  return {data, view.type, view.dims, view.sizes, {view.columns(), 1}, view.device};
}

void Packing::read_outputs() const {
  for (const StandIn& stand_in : stand_ins_) transport_->copy(stand_in.output, stand_in.packed);
}

void Packing::write_back() const {
  for (const StandIn& stand_in : stand_ins_) transport_->copy(stand_in.packed, stand_in.output);
}

}  // namespace shardwright
