// Brings small pieces of files to where they are wanted. Pieces of the same page or of neighbouring
// ones share a read.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "shardwright/sharding/spill/disk_range.h"

namespace shardwright {

// For one thread. After a throw it can only be destroyed, which never waits.
class PageReads {
 public:
  explicit PageReads(Deadline deadline) : deadline_(deadline) {}
  PageReads(const PageReads&) = delete;
  PageReads& operator=(const PageReads&) = delete;
  ~PageReads();

  // All ranges must have one DiskIo. `offset` counts from the start of the file.
  void add(const DiskRange& range, int64_t offset, std::span<std::byte> out);

  // Starts to read what has been added. Returns a number that stands for all of it.
  size_t submit();
  // Both move the reads along.
  bool has_arrived(size_t submitted);
  void wait(size_t submitted);

  // Once all has arrived.
  void clear();
  // What its own lists take.
  int64_t bytes() const { return std::ssize(pieces_) * int64_t{sizeof(Piece) + sizeof(Read)}; }

 private:
  // It lies within one page.
  struct Piece {
    const DiskRange* range = nullptr;
    int64_t offset = 0;
    std::span<std::byte> out;

    int64_t page() const { return offset / kDiskPageBytes; }
  };
  struct Read {
    size_t first_piece = 0;
    size_t end_piece = 0;
    int64_t page = 0;
    int64_t pages = 0;
    bool has_arrived = false;
  };

  const DiskRange& range_of(const Read& read) const { return *pieces_[read.first_piece].range; }
  // Fills the queue, and takes in what has arrived. Returns false if nothing did until `until`.
  bool advance(Deadline until);
  void start_reads();

  const Deadline deadline_;
  DiskIo* io_ = nullptr;
  std::unique_ptr<ReadQueue> queue_;

  std::vector<Piece> pieces_;
  std::vector<Read> reads_;
  size_t started_ = 0;  // Of the reads.
  size_t arrived_ = 0;  // All before this one have.
  std::vector<int> free_buffers_;
  std::vector<size_t> read_of_buffer_;
  std::vector<ReadQueue::Result> results_;
};

}  // namespace shardwright
