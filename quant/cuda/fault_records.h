// Where the kernels of a call that waits for them report faults. A call that has none needs no
// allocation, upload or download for this: the record is left as it was, and the host reads one
// word of its own memory.

#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "shardwright/quant/cuda/gpu.h"

namespace shardwright::cuda {

// Those of one GPU that no call is using. Any thread may borrow from it.
class FaultRecords {
 public:
  // Makes the first.
  explicit FaultRecords(Stream& stream);

 private:
  friend class BorrowedFaults;

  struct Record {
    explicit Record(Stream& stream);
    void clear(Stream& stream) const;
    volatile uint32_t& raised() const { return *reinterpret_cast<uint32_t*>(word.get()); }

    Memory faults;
    Memory word;
  };

  std::mutex mutex_;
  std::vector<std::unique_ptr<Record>> idle_;
};

// For one call, whose kernels all run before anything that is later queued on `stream`. Its
// arguments must outlive it.
class BorrowedFaults {
 public:
  BorrowedFaults(FaultRecords& records, Stream& stream);
  // Waits for the stream, unless take() has.
  ~BorrowedFaults();
  BorrowedFaults(const BorrowedFaults&) = delete;
  BorrowedFaults& operator=(const BorrowedFaults&) = delete;

  // For kernels. It starts with no faults.
  Faults* get() const { return reinterpret_cast<Faults*>(record_->faults.get()); }

  // Waits for the stream, returns what its kernels found, and gives the record back.
  Faults take();

 private:
  FaultRecords& records_;
  Stream& stream_;
  std::unique_ptr<FaultRecords::Record> record_;
};

}  // namespace shardwright::cuda
