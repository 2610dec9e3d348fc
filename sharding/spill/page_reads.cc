#include "shardwright/sharding/spill/page_reads.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include <fmt/format.h>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

constexpr int64_t kMostPages = ReadQueue::kBufferBytes / kDiskPageBytes;

}  // namespace

PageReads::~PageReads() {
  if (queue_) io_->give_back(std::move(queue_));
}

void PageReads::add(const DiskRange& range, int64_t offset, std::span<std::byte> out) {
  while (!out.empty()) {
    const int64_t size = std::min(std::ssize(out), kDiskPageBytes - offset % kDiskPageBytes);
    pieces_.push_back({&range, offset, out.first(size)});
    out = out.subspan(size);
    offset += size;
  }
}

size_t PageReads::submit() {
  const size_t first = reads_.empty() ? 0 : reads_.back().end_piece;
  std::ranges::sort(std::span(pieces_).subspan(first), {},
                    [](const Piece& piece) { return std::pair(piece.range, piece.offset); });
  for (size_t p = first; p < pieces_.size(); ++p) {
    const Piece& piece = pieces_[p];
    if (p == first || piece.range != pieces_[p - 1].range ||
        piece.page() > pieces_[p - 1].page() + 1 ||
        piece.page() >= reads_.back().page + kMostPages) {
      reads_.push_back({.first_piece = p, .page = piece.page()});
    }
    reads_.back().end_piece = p + 1;
    reads_.back().pages = piece.page() - reads_.back().page + 1;
  }
  if (arrived_ < reads_.size()) advance({});
  return reads_.size();
}

bool PageReads::has_arrived(size_t submitted) {
  if (arrived_ < submitted) advance({});
  return arrived_ >= submitted;
}

void PageReads::wait(size_t submitted) {
  while (arrived_ < submitted) {
    const DiskRange& oldest = range_of(reads_[arrived_]);
    const Deadline now = Deadline::clock::now();
    if (now >= deadline_)
      oldest.fail_to_read("the request's deadline passed while it waited for the disk");
    const Deadline timeout = now + io_->read_timeout();
    if (advance(std::min(timeout, deadline_)) || timeout >= deadline_) continue;
    oldest.fail_to_read(
        fmt::format("the disk gave no answer for {} ms", io_->read_timeout().count()));
  }
}

void PageReads::clear() {
  pieces_.clear();
  reads_.clear();
  started_ = arrived_ = 0;
}

void PageReads::start_reads() {
  if (!queue_) {
    io_ = &range_of(reads_.front()).io();
    queue_ = io_->borrow();
    free_buffers_.resize(ReadQueue::kDepth);
    std::iota(free_buffers_.rbegin(), free_buffers_.rend(), 0);
    read_of_buffer_.resize(ReadQueue::kDepth);
  }
  for (; started_ < reads_.size() && !free_buffers_.empty(); free_buffers_.pop_back()) {
    const Read& read = reads_[started_];
    queue_->add({range_of(read).descriptor(), read.page * kDiskPageBytes,
                 read.pages * kDiskPageBytes, free_buffers_.back()});
    read_of_buffer_[free_buffers_.back()] = started_++;
  }
}

bool PageReads::advance(Deadline until) {
  try {
    start_reads();
    queue_->exchange(results_, until);
  } catch (const std::exception& error) {
    range_of(reads_[arrived_]).fail_to_read(error.what());
  }
  for (const auto& [buffer, result] : results_) {
    Read& read = reads_[read_of_buffer_[buffer]];
    const std::byte* const bytes = queue_->buffer(buffer);
    range_of(read).verify(read.page, read.pages, bytes, result);
    for (size_t p = read.first_piece; p < read.end_piece; ++p) {
      const Piece& piece = pieces_[p];
      std::memcpy(piece.out.data(), bytes + (piece.offset - read.page * kDiskPageBytes),
                  piece.out.size());
    }
    read.has_arrived = true;
    free_buffers_.push_back(buffer);
  }
  while (arrived_ < reads_.size() && reads_[arrived_].has_arrived) ++arrived_;
  return !results_.empty();
}

}  // namespace shardwright
