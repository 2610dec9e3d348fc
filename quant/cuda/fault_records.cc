#include "shardwright/quant/cuda/fault_records.h"

#include "shardwright/core/error.h"
#include "shardwright/quant/cuda/transfer.h"

namespace shardwright::cuda {

FaultRecords::FaultRecords(Stream& stream) { idle_.push_back(std::make_unique<Record>(stream)); }

FaultRecords::Record::Record(Stream& stream)
    : faults(stream.gpu().allocate(sizeof(Faults))),
      word(stream.gpu().allocate_mapped(sizeof(uint32_t))) {
  clear(stream);
}

void FaultRecords::Record::clear(Stream& stream) const {
  raised() = 0;
  const Faults none{.raised = reinterpret_cast<uint32_t*>(word.get())};
  stream.upload(faults.get(), reinterpret_cast<const std::byte*>(&none), sizeof(none));
  stream.synchronize();  // The next call may have another stream.
}

BorrowedFaults::BorrowedFaults(FaultRecords& records, Stream& stream)
    : records_(records), stream_(stream) {
  if (const std::lock_guard lock(records.mutex_); !records.idle_.empty()) {
    record_ = std::move(records.idle_.back());
    records.idle_.pop_back();
    return;
  }
  record_ = std::make_unique<FaultRecords::Record>(stream);
}

BorrowedFaults::~BorrowedFaults() {
  try {
    if (record_) take();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): an earlier error is on its way up.
  }
}

Faults BorrowedFaults::take() {
  stream_.synchronize();
  Faults found;
  if (record_->raised() != 0) {
    found = download(get(), 1, stream_).front();
    record_->clear(stream_);
  }
  const std::lock_guard lock(records_.mutex_);
  records_.idle_.push_back(std::move(record_));
  return found;
}

}  // namespace shardwright::cuda
