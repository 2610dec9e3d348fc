#include "shardwright/sharding/spill/row_fetch.h"

#include <algorithm>

#include "shardwright/quant/cpu/pool_rows.h"

namespace shardwright {

std::span<std::byte> RowFetch::allocate(int64_t bytes) {
  constexpr int64_t kBlockBytes = int64_t{64} << 10;
  constexpr int64_t kAlignmentBytes = 4;
  const int64_t taken = round_up(bytes, kAlignmentBytes);
  if (std::ssize(unused_) < taken) {
    const int64_t size = std::max(taken, kBlockBytes);
    unused_ = std::span(
        blocks_.emplace_back(host_device().allocate(size + kRowOverreadBytes)).get(), size);
    allocated_bytes_ += size;
  }
  return std::exchange(unused_, unused_.subspan(taken)).first(bytes);
}

std::optional<RowFetch::Ticket> RowFetch::submit() {
  if (!std::exchange(is_pending_, false)) return std::nullopt;
  return Ticket{reads_.submit(), cuts_.size()};
}

void RowFetch::wait(const Ticket& ticket) {
  reads_.wait(ticket.reads);
  for (; cuts_made_ < ticket.cuts; ++cuts_made_) {
    const auto& [copy, from, to] = cuts_[cuts_made_];
    std::ranges::fill(to, std::byte{0});
    copy_columns(copy, TensorView::matrix(from.data(), ScalarType::kUInt8, 1, std::ssize(from)),
                 MutableTensorView::matrix(to.data(), ScalarType::kUInt8, 1, std::ssize(to)));
  }
}

void RowFetch::finish() {
  for (const auto& [lender, loan] : loans_) loan->finish();
  loans_.clear();
  reads_.clear();
  cuts_.clear();
  cuts_made_ = 0;
  blocks_.clear();
  unused_ = {};
  allocated_bytes_ = 0;
}

}  // namespace shardwright
