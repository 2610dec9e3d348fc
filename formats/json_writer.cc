#include "shardwright/formats/json_writer.h"

#include <bit>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// The bytes of the UTF-8 character with which `text` starts, or 0 if that is ill-formed.
size_t character_bytes(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  const size_t bytes = std::countl_one(lead);
  if (bytes == 0) return 1;
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return 0;
  uint32_t code = lead & 0x7f >> bytes;
  for (size_t i = 1; i < bytes; ++i) {
    if ((text[i] & 0xc0) != 0x80) return 0;
    code = code << 6 | (text[i] & 0x3f);
  }
  const uint32_t least = bytes == 2 ? 0x80 : bytes == 3 ? 0x800 : 0x10000;
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  return code >= least && code <= 0x10ffff && !surrogate ? bytes : 0;
}

}  // namespace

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
    const size_t bytes = character_bytes(characters);
    const auto first = static_cast<uint8_t>(characters[0]);
    const auto last = static_cast<uint8_t>(characters[bytes == 2 ? 1 : 0]);
    if (bytes == 0) {
      out_ += "\\ufffd";
    } else if (first == '\n') {
      out_ += "\\n";
    } else if (first < 0x20 || first == 0x7f || (first == 0xc2 && last < 0xa0)) {
      out_ += fmt::format("\\u{:04x}", last);  // No control character reaches a terminal.
    } else {
      if (first == '"' || first == '\\') out_ += '\\';
      out_ += characters.substr(0, bytes);
    }
    characters.remove_prefix(bytes == 0 ? 1 : bytes);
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
