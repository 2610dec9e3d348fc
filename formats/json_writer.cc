#include "shardwright/formats/json_writer.h"

#include <utf8.h>

#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "shardwright/core/error.h"

namespace shardwright {

JsonWriter& JsonWriter::begin(char opener, JsonLayout layout) {
  literal({&opener, 1});
  const bool one_line = layout == JsonLayout::kOneLine || (!open_.empty() && open_.back().one_line);
  open_.push_back({opener == '{' ? '}' : ']', one_line});
  return *this;
}

JsonWriter& JsonWriter::end() {
  if (open_.empty()) fail(ErrorKind::kInternal, "a JSON writer closed more than it opened");
  const Container container = open_.back();
  open_.pop_back();
  if (!container.one_line && !container.empty) break_line();
  out_ += container.closer;
  return *this;
}

JsonWriter& JsonWriter::key(std::string_view name) {
  text(name);
  out_ += ": ";
  after_key_ = true;
  return *this;
}

std::string JsonWriter::finish() {
  if (!open_.empty()) fail(ErrorKind::kInternal, "a JSON writer left a list or object open");
  if (out_.find('\n') != std::string::npos) out_ += '\n';
  return std::exchange(out_, {});
}

JsonWriter& JsonWriter::literal(std::string_view token) {
  start_item();
  out_ += token;
  return *this;
}

JsonWriter& JsonWriter::real(double number) {
  return std::isfinite(number) ? literal(fmt::format("{}", number)) : null();
}

JsonWriter& JsonWriter::text(std::string_view characters) {
  literal("\"");
  while (!characters.empty()) {
    const std::string_view valid = characters.substr(0, utf8::find_invalid(characters));
    for (const auto* next = valid.begin(); next != valid.end();) {
      const char32_t code = utf8::unchecked::next(next);
      if (code == '\n') {
        out_ += "\\n";
      } else if (code < 0x20 || (code >= 0x7f && code < 0xa0)) {
        // No control character reaches a terminal.
        out_ += fmt::format("\\u{:04x}", static_cast<uint32_t>(code));
      } else {
        if (code == '"' || code == '\\') out_ += '\\';
        utf8::append(code, out_);
      }
    }
    characters.remove_prefix(valid.size());
    if (characters.empty()) break;
    out_ += "\\ufffd";
    characters.remove_prefix(1);
  }
  out_ += '"';
  return *this;
}

void JsonWriter::start_item() {
  if (std::exchange(after_key_, false) || open_.empty()) return;
  Container& container = open_.back();
  if (!std::exchange(container.empty, false)) out_ += container.one_line ? ", " : ",";
  if (!container.one_line) break_line();
}

void JsonWriter::break_line() { out_.append("\n").append(2 * open_.size(), ' '); }

}  // namespace shardwright
