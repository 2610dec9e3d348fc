#include "shardwright/comm/transport.h"

#include <cstring>
#include <utility>
#include <vector>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/error.h"
#include "shardwright/core/half.h"

namespace shardwright {
namespace {

// Adds up the rows of `terms`, first to last.
template <typename T, typename Add>
void add_rows(const TensorView& terms, std::byte* sums, const Add& add) {
  auto* sum = reinterpret_cast<T*>(sums);
  std::memcpy(sum, terms.data, terms.row(0).size_bytes());
  for (int64_t row = 1; row < terms.rows(); ++row) {
    const T* term = terms.row(row).as<T>();
    for (int64_t i = 0; i < terms.columns(); ++i) sum[i] = add(sum[i], term[i]);
  }
}

void add_rows(const TensorView& terms, std::byte* sums) {
  const auto plus = [](auto a, auto b) { return a + b; };
  switch (terms.type) {
    case ScalarType::kInt32:  // Unsigned, so that overflow wraps.
      return add_rows<uint32_t>(terms, sums, plus);
    case ScalarType::kInt64:
      return add_rows<uint64_t>(terms, sums, plus);
    case ScalarType::kFloat32:
      return add_rows<float>(terms, sums, plus);
    case ScalarType::kFloat64:
      return add_rows<double>(terms, sums, plus);
    case ScalarType::kFloat16:
      return add_rows<uint16_t>(terms, sums, [](uint16_t a, uint16_t b) {
        return float_to_fp16(fp16_to_float(a) + fp16_to_float(b));
      });
    case ScalarType::kBFloat16:
      return add_rows<uint16_t>(terms, sums, [](uint16_t a, uint16_t b) {
        return float_to_bf16(bf16_to_float(a) + bf16_to_float(b));
      });
    default:
      fail(ErrorKind::kInternal, "{} cannot be summed", terms.type);
  }
}

class StagedTransport final : public Transport {
 public:
  explicit StagedTransport(std::shared_ptr<Transport> inner) : inner_(std::move(inner)) {}

  int rank() const override { return inner_->rank(); }
  int world_size() const override { return inner_->world_size(); }

  void exchange(std::span<const Bytes> send, std::span<const MutableBytes> receive,
                Deadline deadline) override {
    std::vector<Tensor> outgoing;
    std::vector<Tensor> incoming;
    std::vector<Bytes> staged_send;
    std::vector<MutableBytes> staged_receive;
    for (int peer = 0; peer < world_size(); ++peer) {
      const MutableTensorView& out = outgoing.emplace_back(stage(send[peer])).view;
      if (out.size() > 0) inner_->copy(as_vector(send[peer]), out);
      staged_send.emplace_back(bytes_of(out));
      staged_receive.push_back(bytes_of(incoming.emplace_back(stage(receive[peer])).view));
    }
    inner_->exchange(staged_send, staged_receive, deadline);
    for (int peer = 0; peer < world_size(); ++peer) {
      if (!receive[peer].empty()) inner_->copy(incoming[peer].view, as_vector(receive[peer]));
    }
  }

 private:
  template <typename Byte>
  static BasicTensorView<Byte> as_vector(std::span<Byte> bytes) {
    return BasicTensorView<Byte>::vector(bytes.data(), ScalarType::kUInt8, std::ssize(bytes));
  }

  Tensor stage(Bytes like) {
    Tensor staged{.memory = like.empty() ? nullptr : inner_->allocate(std::ssize(like))};
    staged.view = as_vector(MutableBytes(staged.memory.get(), like.size()));
    staged.view.device = inner_->device();
    return staged;
  }

  const std::shared_ptr<Transport> inner_;
};

}  // namespace

// Each rank sums one part of the vector, and sends that to all.
void Transport::all_reduce(const MutableTensorView& values, Deadline deadline) {
  const int ranks = world_size();
  std::vector<MutableBytes> parts;
  for (int peer = 0; peer < ranks; ++peer) {
    const int64_t begin = even_cut(values.size(), ranks, peer);
    parts.push_back(
        bytes_of(values.slice_rows(begin, even_cut(values.size(), ranks, peer + 1) - begin)));
  }
  const MutableBytes own = parts[rank()];
  const Tensor terms =
      Tensor::matrix(values.type, ranks, std::ssize(own) / element_bytes(values.type));
  std::vector<MutableBytes> rows(ranks);
  for (int peer = 0; peer < ranks; ++peer) rows[peer] = bytes_of(terms.view.row(peer));
  exchange(std::vector<Bytes>(parts.begin(), parts.end()), rows, deadline);

  if (!own.empty()) add_rows(terms.view, own.data());
  std::vector<Bytes> sums(ranks, own);
  sums[rank()] = parts[rank()] = {};
  exchange(sums, parts, deadline);
}

Memory Transport::allocate(int64_t bytes) { return host_device().allocate(bytes); }

void Transport::copy(const TensorView& from, const MutableTensorView& to) {
  copy_elements(from, to);
}

std::shared_ptr<Transport> staged_through(std::shared_ptr<Transport> device_transport) {
  return std::make_shared<StagedTransport>(std::move(device_transport));
}

}  // namespace shardwright
