#include "shardwright/sharding/spill/disk_range.h"

#include <algorithm>
#include <atomic>
#include <system_error>
#include <utility>

#include <fmt/format.h>

#include "shardwright/core/digest.h"
#include "shardwright/core/read_error.h"

namespace shardwright {

DiskRange::DiskRange(DiskIo& io, std::shared_ptr<const OpenFile> file, const Bounds& bounds,
                     uint32_t* checksums, std::string table)
    : io_(&io),
      file_(std::move(file)),
      descriptor_(io.open(file_)),
      bounds_(bounds),
      checksums_(checksums),
      table_(std::move(table)) {
  std::fill_n(checksums_, pages(), 0);
}

uint32_t DiskRange::checksum_of(int64_t offset, std::span<const std::byte> bytes) const {
  uint32_t sum = 0;
  while (!bytes.empty()) {
    const int64_t size =
        std::min(std::ssize(bytes), bounds_.step - (offset - bounds_.origin) % bounds_.step);
    sum += static_cast<uint32_t>(Digest().add(offset).add(bytes.first(size)).value());
    bytes = bytes.subspan(size);
    offset += size;
  }
  return sum;
}

void DiskRange::record(int64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const int64_t size = std::min(std::ssize(bytes), kDiskPageBytes - offset % kDiskPageBytes);
    std::atomic_ref(checksums_[offset / kDiskPageBytes - first_page()])
        .fetch_add(checksum_of(offset, bytes.first(size)), std::memory_order_relaxed);
    bytes = bytes.subspan(size);
    offset += size;
  }
}

void DiskRange::verify(int64_t page, int64_t pages, const std::byte* bytes, int64_t result) const {
  if (result < 0) fail_to_read(std::generic_category().message(static_cast<int>(-result)));
  const int64_t start = page * kDiskPageBytes;
  for (const int64_t last = page + pages; page < last; ++page) {
    const int64_t begin = std::max(page * kDiskPageBytes, bounds_.begin);
    const int64_t end = std::min((page + 1) * kDiskPageBytes, bounds_.end);
    if (end > start + result) {
      fail_to_read(fmt::format("it has been truncated, and ends before byte {}", end - 1));
    }
    if (checksum_of(begin, std::span(bytes + (begin - start), end - begin)) ==
        checksums_[page - first_page()])
      continue;
    fail_to_read(fmt::format(
        "bytes {} to {} differ from those that were loaded, so it is damaged or has been written "
        "to; replace a file that is in use by renaming over it",
        begin, end - 1));
  }
}

void DiskRange::fail_to_read(std::string_view reason) const {
  throw ReadError(fmt::format("{}: cannot read {}: {}", table_, file_->origin(), reason));
}

}  // namespace shardwright
