#include "shardwright/server/runtime/log.h"

#include <algorithm>
#include <chrono>
#include <cstdio>

#include <fmt/chrono.h>

#include "shardwright/formats/json_writer.h"

namespace shardwright::server {
namespace {

void write_line(std::string_view level, std::string_view event,
                std::initializer_list<LogField> fields) {
  const auto now = std::chrono::floor<std::chrono::milliseconds>(std::chrono::system_clock::now());
  std::string line = fmt::format("time={:%FT%T}Z level={} event={}", now, level, event);
  for (const auto& [name, value] : fields) {
    const bool is_word = !value.empty() && std::ranges::all_of(value, [](char c) {
      return c > ' ' && c <= '~' && c != '"' && c != '=' && c != '\\';
    });
    line += fmt::format(" {}={}", name, is_word ? value : JsonWriter().value(value).finish());
  }
  line += '\n';
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace

void log_info(std::string_view event, std::initializer_list<LogField> fields) {
  write_line("info", event, fields);
}

void log_warning(std::string_view event, std::initializer_list<LogField> fields) {
  write_line("warning", event, fields);
}

}  // namespace shardwright::server
