#include "shardwright/tests/support/command_line.h"

#include <fcntl.h>
#include <spawn.h>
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

}  // namespace

CommandResult run_shardwright(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), "cli/shardwright");
  std::vector<char*> argv(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) argv[i] = arguments[i].data();

  std::FILE* out = std::tmpfile();
  std::FILE* err = std::tmpfile();
  if (out == nullptr || err == nullptr) throw std::runtime_error("cannot make temporary files");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, fileno(out), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, fileno(err), STDERR_FILENO);
  pid_t child = 0;
  const int failure = posix_spawn(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  if (failure != 0 || waitpid(child, &status, 0) != child) {
    throw std::runtime_error("cannot run cli/shardwright");
  }
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), read_and_close(out),
          read_and_close(err)};
}

}  // namespace shardwright
