#include "shardwright/cli/console.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>

#include "shardwright/core/error.h"

namespace shardwright::cli {
namespace {

// A terminal or /dev/null keeps no file, so there it does no harm to print both.
bool is_standard_output(const std::string& path) {
  struct stat file{};
  struct stat stream{};
  return stat(path.c_str(), &file) == 0 && fstat(STDOUT_FILENO, &stream) == 0 &&
         file.st_dev == stream.st_dev && file.st_ino == stream.st_ino && !S_ISCHR(file.st_mode);
}

}  // namespace

void hold_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    // It gets the lowest free number, and is open the wrong way, so that using it still fails.
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", stream == STDIN_FILENO ? O_WRONLY : O_RDONLY);
  }
}

void write_note(std::string_view text) {
  const auto before = std::signal(SIGPIPE, SIG_IGN);
  std::fwrite(text.data(), 1, text.size(), stderr);
  std::signal(SIGPIPE, before);
}

void print_result(std::string_view text, const std::optional<std::string>& file) {
  if (file && is_standard_output(*file)) return write_note(text);
  std::fwrite(text.data(), 1, text.size(), stdout);
  flush_results();
}

void flush_results() {
  if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return;
  std::clearerr(stdout);
  fail(ErrorKind::kUnavailable, "cannot write to standard output: {}", std::strerror(errno));
}

}  // namespace shardwright::cli
