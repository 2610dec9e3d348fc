// What one thread's lookups hold of stores that are not resident: rows on their way from disk, room
// for those, and whatever keeps the other addresses valid.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "shardwright/quant/row_codec.h"
#include "shardwright/sharding/spill/page_reads.h"

namespace shardwright {

// A round is any number of ShardStore::find_rows() and submit(), a wait() for each ticket, and then
// finish(). After a throw it can only be destroyed.
class RowFetch {
 public:
  // A store's own state for one round.
  class Loan {
   public:
    virtual ~Loan() = default;
    // The rows have been used. If it throws, they were not to be trusted.
    virtual void finish() = 0;
  };

  struct Ticket {
    size_t reads = 0;
    size_t cuts = 0;
  };

  explicit RowFetch(Deadline deadline = current_deadline()) : reads_(deadline) {}

  // For stores.

  // The round's loan from `lender`, which is made from `arguments` the first time.
  template <typename Kind, typename... Arguments>
  Kind& loan_from(const void* lender, Arguments&&... arguments) {
    std::unique_ptr<Loan>& loan = loans_[lender];
    if (!loan) loan = std::make_unique<Kind>(std::forward<Arguments>(arguments)...);
    return static_cast<Kind&>(*loan);
  }

  // Room for a row until the round ends.
  std::span<std::byte> allocate(int64_t bytes);
  void read(const DiskRange& range, int64_t offset, std::span<std::byte> out) {
    reads_.add(range, offset, out);
  }
  // Copies columns from one row to another, once the reads so far have arrived.
  void cut(const ColumnCopy& copy, std::span<const std::byte> from, std::span<std::byte> to) {
    cuts_.push_back({copy, from, to});
  }
  // Says that an address was given out whose row may not be there yet.
  void mark_pending() { is_pending_ = true; }

  // For whoever reads the rows.

  // Starts the reads. Unset if the addresses since the last call can be used at once.
  std::optional<Ticket> submit();
  // Whether wait() would return at once.
  bool has_arrived(const Ticket& ticket) { return reads_.has_arrived(ticket.reads); }
  void wait(const Ticket& ticket);
  void finish();

  // What the round has taken so far.
  int64_t bytes() const { return allocated_bytes_ + reads_.bytes(); }

 private:
  struct Cut {
    ColumnCopy copy;
    std::span<const std::byte> from;
    std::span<std::byte> to;
  };

  PageReads reads_;
  bool is_pending_ = false;
  std::vector<Cut> cuts_;
  size_t cuts_made_ = 0;

  std::vector<Memory> blocks_;
  std::span<std::byte> unused_;
  int64_t allocated_bytes_ = 0;
  std::unordered_map<const void*, std::unique_ptr<Loan>> loans_;
};

}  // namespace shardwright
