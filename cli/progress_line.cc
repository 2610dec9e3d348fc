#include "shardwright/cli/progress_line.h"

#include <unistd.h>

#include <utility>

#include <fmt/format.h>

#include "shardwright/cli/console.h"

namespace shardwright::cli {

constexpr const char* kWipeLine = "\r\x1b[K";

ProgressLine::~ProgressLine() { clear(); }

void ProgressLine::clear() {
  if (std::exchange(shown_, false)) write_note(kWipeLine);
}

ProgressCallback ProgressLine::callback() {
  if (isatty(STDERR_FILENO) == 0) return {};
  return [this](int64_t done, int64_t total) {
    if (Clock::now() < next_update_) return;
    next_update_ = Clock::now() + std::chrono::milliseconds(200);
    shown_ = true;
    note("{}{}: {:.0f}%", kWipeLine, job_,
         100 * static_cast<double>(done) / static_cast<double>(total));
  };
}

}  // namespace shardwright::cli
