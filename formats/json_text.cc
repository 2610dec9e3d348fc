#include "shardwright/formats/json_text.h"

#include <algorithm>
#include <cstdint>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr std::string_view kByteOrderMark = "\ufeff";

bool is_continuation(char byte) { return (byte & 0xc0) == 0x80; }

void append_utf8(uint32_t code, std::string& out) {
  const int extra = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  const uint32_t lead = extra == 0 ? 0 : 0xff80U >> extra;
  out += static_cast<char>(lead | code >> (6 * extra));
  for (int i = extra - 1; i >= 0; --i) out += static_cast<char>(0x80 | (code >> (6 * i) & 0x3f));
}

std::string from_utf16(std::string_view text, bool big_endian, std::string_view origin) {
  const auto unit = [&](size_t i) -> uint32_t {
    return static_cast<uint8_t>(text[i + (big_endian ? 0 : 1)]) << 8 |
           static_cast<uint8_t>(text[i + (big_endian ? 1 : 0)]);
  };
  std::string out;
  for (size_t i = 0; i < text.size(); i += 2) {
    if (i + 1 == text.size()) refuse("{}: its UTF-16 text ends within a character", origin);
    uint32_t code = unit(i);
    if (code >> 10 == 0x36 && i + 3 < text.size() && unit(i + 2) >> 10 == 0x37) {
      i += 2;  // A surrogate pair. Half of one becomes invalid UTF-8, which the parser reports.
      code = 0x10000 + ((code & 0x3ff) << 10 | (unit(i) & 0x3ff));
    }
    append_utf8(code, out);
  }
  return out;
}

// JSON starts with an ASCII character, so UTF-16 without a byte-order mark shows by a zero byte.
std::string to_utf8(std::string_view text, std::string_view origin) {
  const bool pair = text.size() >= 2;
  const bool big_endian = pair && (text.starts_with("\xfe\xff") || text[0] == 0);
  const bool little_endian = pair && (text.starts_with("\xff\xfe") || text[1] == 0);
  std::string out =
      big_endian || little_endian ? from_utf16(text, big_endian, origin) : std::string(text);
  size_t marks = 0;
  while (std::string_view(out).substr(marks).starts_with(kByteOrderMark)) {
    marks += kByteOrderMark.size();
  }
  out.erase(0, marks);
  return out;
}

// Where the comment that starts at `begin` ends, or `begin` if none starts there.
size_t end_of_comment(std::string_view text, size_t begin, std::string_view origin) {
  const std::string_view rest = text.substr(begin);
  if (rest.starts_with("//") || rest.starts_with('#')) {
    return std::min(text.find_first_of("\r\n", begin), text.size());
  }
  if (!rest.starts_with("/*")) return begin;
  const size_t close = text.find("*/", begin + 2);
  if (close == kNone) {
    refuse("{}: {}: this comment is never closed", origin, line_and_column(text, begin));
  }
  return close + 2;
}

void blank_comments_and_trailing_commas(std::string& text, std::string_view origin) {
  char previous = ',';   // The last character that is neither space nor comment.
  size_t comma = kNone;  // Its offset, if it is a comma after a value.
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == ' ' || c == '\t' || c == '\r' || c == '\n') continue;
    if (const size_t end = end_of_comment(text, i, origin); end > i) {
      for (; i < end; ++i) {
        if (text[i] != '\n' && text[i] != '\r') text[i] = ' ';
      }
      --i;
      continue;
    }
    if ((c == ']' || c == '}') && comma != kNone) text[comma] = ' ';
    comma = c == ',' && std::string_view(",:[{").find(previous) == kNone ? i : kNone;
    previous = c;
    if (c != '"') continue;
    for (++i; i < text.size() && text[i] != '"'; ++i) {
      if (text[i] == '\\') ++i;
    }
  }
}

}  // namespace

std::string standardize_json(std::string_view text, std::string_view origin) {
  std::string out = to_utf8(text, origin);
  // The parser would take a NUL for the end, and overlook what follows.
  if (const size_t nul = out.find('\0'); nul != kNone) {
    refuse("{}: {}: found a NUL byte; JSON must be UTF-8 or UTF-16 text", origin,
           line_and_column(out, nul));
  }
  blank_comments_and_trailing_commas(out, origin);
  return out;
}

std::string line_and_column(std::string_view text, size_t offset) {
  int64_t line = 1;
  int64_t column = 1;
  for (size_t i = 0; i < std::min(offset, text.size()); ++i) {
    if (text[i] == '\n' || (text[i] == '\r' && !text.substr(i).starts_with("\r\n"))) {
      ++line;
      column = 1;
    } else if (!is_continuation(text[i])) {
      ++column;
    }
  }
  return "line " + std::to_string(line) + ", column " + std::to_string(column);
}

}  // namespace shardwright
