#include "shardwright/comm/rendezvous.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <limits>
#include <string_view>

#include "shardwright/core/error.h"
#include "shardwright/core/limits.h"
#include "shardwright/core/text.h"

namespace shardwright {
namespace {

constexpr std::array kRequired = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"};

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::optional<int> number(const char* name, int least, int64_t most) {
  const std::string_view text = variable(name);
  if (text.empty()) return std::nullopt;
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value < least || value > most) {
    refuse("{} is {}, but must be a whole number from {} to {}", name, in_quotes(text), least,
           most);
  }
  return value;
}

}  // namespace

bool launched_as_rank() {
  return std::ranges::none_of(kRequired, [](const char* name) { return variable(name).empty(); });
}

std::optional<int> launcher_ranks_on_host(int world_size) {
  const std::string_view text = variable("LOCAL_WORLD_SIZE");
  int count = 0;
  std::from_chars(text.begin(), text.end(), count);
  if (count < 1 || variable("WORLD_SIZE") != std::to_string(world_size)) return std::nullopt;
  return std::min(count, world_size);
}

Rendezvous rendezvous_from_environment() {
  for (const char* name : kRequired) {
    if (!variable(name).empty()) continue;
    refuse(
        "{} is not set; joining a group takes RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, "
        "which torchrun sets",
        name);
  }
  const int world_size = *number("WORLD_SIZE", 1, kMaxWorldSize);
  const int rank = *number("RANK", 0, world_size - 1);
  return {.rank = rank,
          .world_size = world_size,
          .local_rank = number("LOCAL_RANK", 0, world_size - 1).value_or(rank),
          .master_address = std::string(variable("MASTER_ADDR")),
          .master_port = *number("MASTER_PORT", 1, 65535),
          .launcher_hosts_store = variable("TORCHELASTIC_USE_AGENT_STORE") == "True",
          .attempt = std::string(variable("TORCHELASTIC_RESTART_COUNT")),
          .listening_socket = number("SHARDWRIGHT_LISTEN_FD", 0, std::numeric_limits<int>::max())};
}

}  // namespace shardwright
