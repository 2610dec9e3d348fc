// A whole file, mapped for reading, that cannot end the process.
//
// Reading a page that has been truncated away, or that the disk cannot give, raises SIGBUS. The
// handler here turns the mapping into zeros and marks it, so the reader goes on and learns of it
// from require_intact(). Any other SIGBUS goes to the handler that was there before.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "shardwright/core/weight_source.h"

namespace shardwright {

// Any thread may call.
class MappedFile {
 public:
  explicit MappedFile(std::shared_ptr<const OpenFile> file);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  // A page past the end can be read too.
  const std::byte* data() const { return data_; }

  // Starts to read these bytes from disk, unless they are in the page cache.
  static void prefetch(const std::byte* first, int64_t bytes);

  // Throws unless all that has been read from it so far was the file as it was opened.
  void require_intact() const;

  struct Registration;

 private:
  const std::shared_ptr<const OpenFile> file_;
  const int64_t bytes_;
  std::byte* data_ = nullptr;
  Registration& registration_;
};

}  // namespace shardwright
