// The bytes of a checkpoint that hold one tensor of a shard, with a checksum for each page.
//
// The checkpoint's own checksums cover blocks of 512 KiB, which is too much to read for one row. So
// loading reads the shard once, verifies those, and records finer ones. Every later read is checked
// against them.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "shardwright/sharding/spill/disk_io.h"

namespace shardwright {

// Offsets and pages count from the start of the file. Any thread may call.
class DiskRange {
 public:
  struct Bounds {
    int64_t begin = 0;
    int64_t end = 0;
    // record() is given the bytes in pieces, which are cut at `origin` plus multiples of `step`.
    int64_t origin = 0;
    int64_t step = 0;
  };

  // `checksums` has room for pages(). It and `io` must outlive the range. `table` is for messages.
  DiskRange(DiskIo& io, std::shared_ptr<const OpenFile> file, const Bounds& bounds,
            uint32_t* checksums, std::string table);

  DiskIo& io() const { return *io_; }
  int descriptor() const { return descriptor_; }
  int64_t pages() const { return ceil_div(bounds_.end, kDiskPageBytes) - first_page(); }

  // Takes each byte of the range once.
  void record(int64_t offset, std::span<const std::byte> bytes) const;

  // Throws unless a read of `pages` from `page` gave what was recorded. `result` is the read's.
  void verify(int64_t page, int64_t pages, const std::byte* bytes, int64_t result) const;

  // Throws a ReadError, naming the table and the file.
  [[noreturn]] void fail_to_read(std::string_view reason) const;

 private:
  int64_t first_page() const { return bounds_.begin / kDiskPageBytes; }
  // Of bytes within one page. Those of a page's pieces add up to the page's.
  uint32_t checksum_of(int64_t offset, std::span<const std::byte> bytes) const;

  DiskIo* io_;
  std::shared_ptr<const OpenFile> file_;
  int descriptor_;
  Bounds bounds_;
  uint32_t* checksums_;
  std::string table_;
};

}  // namespace shardwright
