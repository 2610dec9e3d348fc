#include "shardwright/tests/support/command_line.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <stdexcept>

namespace shardwright {
namespace {

std::string read_and_close(std::FILE* file) {
  std::string text;
  std::array<char, 4096> buffer;
  for (ssize_t n = 0;
       (n = pread(fileno(file), buffer.data(), buffer.size(), std::ssize(text))) > 0;) {
    text.append(buffer.data(), n);
  }
  std::fclose(file);
  return text;
}

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kIsSanitized = true;
#else
constexpr bool kIsSanitized = false;
#endif

bool set_limit(int resource, int64_t value) {
  const rlimit limit{static_cast<rlim_t>(value), static_cast<rlim_t>(value)};
  return value == 0 || setrlimit(resource, &limit) == 0;
}

}  // namespace

CommandResult run_shardwright(std::vector<std::string> arguments, const ProcessLimits& limits) {
  arguments.insert(arguments.begin(), "cli/shardwright");
  std::vector<char*> argv(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) argv[i] = arguments[i].data();

  std::FILE* out = std::tmpfile();
  std::FILE* err = std::tmpfile();
  if (out == nullptr || err == nullptr) throw std::runtime_error("cannot make temporary files");
  const pid_t child = fork();
  if (child == 0) {
    if (dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO) >= 0 &&
        dup2(fileno(out), STDOUT_FILENO) >= 0 && dup2(fileno(err), STDERR_FILENO) >= 0 &&
        set_limit(RLIMIT_AS, kIsSanitized ? 0 : limits.address_space_bytes) &&
        set_limit(RLIMIT_FSIZE, limits.file_bytes)) {
      execv(argv[0], argv.data());
    }
    _exit(127);
  }
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) != child) {
    throw std::runtime_error("cannot run cli/shardwright");
  }
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), read_and_close(out),
          read_and_close(err)};
}

}  // namespace shardwright
