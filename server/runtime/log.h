// One line on standard error for each event, in logfmt:
//
//   time=2027-01-05T09:30:00.125Z level=info event=version_loaded version=2 seconds=0.31

#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include <fmt/format.h>

namespace shardwright::server {

struct LogField {
  template <typename Value>
  LogField(std::string_view key, const Value& given) : name(key), value(fmt::to_string(given)) {}

  std::string_view name;
  std::string value;  // Any bytes.
};

// Any thread may call.
void log_info(std::string_view event, std::initializer_list<LogField> fields = {});
void log_warning(std::string_view event, std::initializer_list<LogField> fields);

}  // namespace shardwright::server
