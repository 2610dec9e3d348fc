#include "shardwright/cli/launcher.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>

#include <fmt/format.h>

#include "shardwright/cli/command.h"
#include "shardwright/comm/sockets.h"
#include "shardwright/formats/file_descriptor.h"

namespace shardwright::cli {
namespace {

constexpr const char* kErrorFileVariable = "SHARDWRIGHT_ERROR_FD";
constexpr const char* kLoopback = "127.0.0.1";
constexpr int kMostLocalRanks = 256;
// Ranks that fail together do so within this, and each may know something about the cause.
constexpr std::chrono::seconds kGrace(1);

struct Child {
  pid_t pid = 0;
  FileDescriptor error_file;
  std::optional<int> status;  // As waitpid() gives it.
  bool killed_by_us = false;

  bool failed() const { return status && *status != 0 && !killed_by_us; }

  std::string message() const {
    std::string text(std::max<off_t>(lseek(error_file.get(), 0, SEEK_END), 0), '\0');
    text.resize(std::max<ssize_t>(pread(error_file.get(), text.data(), text.size(), 0), 0));
    return text;
  }
};

// Holds back the signals that the launcher acts on, so that it can wait for them.
class Signals {
 public:
  Signals() {
    sigemptyset(&watched_);
    std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, exit statuses would be lost.
    for (const int number : {SIGCHLD, SIGINT, SIGTERM, SIGHUP}) {
      struct sigaction action = {};
      sigaction(number, nullptr, &action);
      if (action.sa_handler != SIG_IGN) sigaddset(&watched_, number);
    }
    sigprocmask(SIG_BLOCK, &watched_, &before_);
  }
  Signals(const Signals&) = delete;
  Signals& operator=(const Signals&) = delete;
  ~Signals() { restore(); }

  void restore() const { sigprocmask(SIG_SETMASK, &before_, nullptr); }

  // Returns the signal, or -1 if none came soon.
  int wait() const {
    constexpr timespec kPatience{0, 100'000'000};
    return sigtimedwait(&watched_, nullptr, &kPatience);
  }

 private:
  sigset_t watched_ = {};
  sigset_t before_ = {};
};

void set_variable(const char* name, int value) { setenv(name, std::to_string(value).c_str(), 1); }

void pass_on(const char* name, int descriptor) {
  fcntl(descriptor, F_SETFD, 0);
  set_variable(name, descriptor);
}

class Launcher {
 public:
  Launcher() = default;
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;
  ~Launcher() { kill_the_rest(); }

  void start(const std::vector<std::string>& command, int world_size) {
    // Rank 0 inherits the socket, so no other program can take the port in between.
    const Listener listener = listen_on(kLoopback, 0);
    const FileDescriptor socket(listener.socket);
    const pid_t launcher = getpid();
    std::fflush(nullptr);
    for (int rank = 0; rank < world_size; ++rank) {
      FileDescriptor error_file(memfd_create("error", MFD_CLOEXEC));
      const pid_t pid = error_file.get() < 0 ? -1 : fork();
      if (pid < 0)
        fail(ErrorKind::kUnavailable, "cannot start rank {}: {}", rank, std::strerror(errno));
      if (pid > 0) {
        children_.push_back({pid, std::move(error_file)});
        continue;
      }
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != launcher) _exit(kExitFailure);
      signals_.restore();
      for (const char* name : {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME",
                               "TORCHELASTIC_USE_AGENT_STORE", "SHARDWRIGHT_LISTEN_FD"}) {
        unsetenv(name);
      }
      for (const char* name : {"RANK", "LOCAL_RANK"}) set_variable(name, rank);
      for (const char* name : {"WORLD_SIZE", "LOCAL_WORLD_SIZE"}) set_variable(name, world_size);
      setenv("MASTER_ADDR", kLoopback, 1);
      set_variable("MASTER_PORT", listener.port);
      pass_on(kErrorFileVariable, error_file.get());
      if (rank == 0) pass_on("SHARDWRIGHT_LISTEN_FD", socket.get());
      try {
        hand_over(command);
      } catch (const std::exception& error) {
        leave_error_for_launcher(error.what());
      }
      _exit(kExitFailure);
    }
  }

  void wait() {
    using Clock = std::chrono::steady_clock;
    Clock::time_point give_up = Clock::time_point::max();
    while (Clock::now() < give_up) {
      if (const int number = signals_.wait(); number > 0 && number != SIGCHLD) die_of(number);
      for (Child& child : children_) {
        int status = 0;
        if (child.status || waitpid(child.pid, &status, WNOHANG) != child.pid) continue;
        child.status = status;
        if (status != 0) give_up = std::min(give_up, Clock::now() + kGrace);
      }
      if (std::ranges::all_of(children_, [](const Child& c) { return c.status.has_value(); }))
        break;
    }
    kill_the_rest();
  }

  // A death explains the errors of the others, and bad input explains a lost connection.
  void report() const {
    const auto weight = [](const Child& child) {
      if (!child.failed()) return 0;
      if (WIFSIGNALED(*child.status)) return 3;
      return WEXITSTATUS(*child.status) == kExitFailure ? 1 : 2;
    };
    const auto cause = std::ranges::max_element(children_, {}, weight);
    if (!cause->failed()) return;
    const int status = *cause->status;
    const auto rank = cause - children_.begin();
    if (WIFSIGNALED(status)) {
      const auto witness =
          std::ranges::find_if(children_, [](const Child& c) { return !c.message().empty(); });
      fail(ErrorKind::kUnavailable, "rank {} was ended by signal {} ({}){}", rank, WTERMSIG(status),
           strsignal(WTERMSIG(status)),
           witness == children_.end() ? "" : "; " + witness->message());
    }
    const int code = WEXITSTATUS(status);
    const std::string message = cause->message();
    throw Error(code == kExitBadInput ? ErrorKind::kInvalidInput
                : code == kExitNoPlan ? ErrorKind::kNoPlan
                                      : ErrorKind::kUnavailable,
                message.empty() ? fmt::format("rank {} exited with code {}", rank, code) : message);
  }

 private:
  void kill_the_rest() {
    for (Child& child : children_) {
      if (!child.status) child.killed_by_us = kill(child.pid, SIGKILL) == 0;
    }
    for (Child& child : children_) {
      if (!child.status) waitpid(child.pid, &child.status.emplace(), 0);
    }
  }

  // So that a shell sees the interruption for what it was.
  [[noreturn]] void die_of(int number) {
    kill_the_rest();
    std::signal(number, SIG_DFL);
    signals_.restore();
    std::raise(number);
    _exit(128 + number);
  }

  Signals signals_;
  std::vector<Child> children_;
};

}  // namespace

void launch_ranks(const std::vector<std::string>& command, int world_size) {
  if (world_size > kMostLocalRanks) {
    refuse("--processes starts at most {} ranks, but the world size is {}; use torchrun",
           kMostLocalRanks, world_size);
  }
  Launcher launcher;
  launcher.start(command, world_size);
  launcher.wait();
  launcher.report();
}

void hand_over(const std::vector<std::string>& command) {
  std::vector<char*> arguments(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) arguments[i] = const_cast<char*>(command[i].c_str());
  execv(arguments[0], arguments.data());
  fail(ErrorKind::kUnavailable, "cannot start {}: {}", printable(command[0]), std::strerror(errno));
}

bool leave_error_for_launcher(const char* message) {
  const char* variable = std::getenv(kErrorFileVariable);
  if (variable == nullptr) return false;
  const auto descriptor = static_cast<int>(std::strtol(variable, nullptr, 10));
  return write(descriptor, message, std::strlen(message)) > 0;
}

}  // namespace shardwright::cli
