#include "shardwright/formats/json_text.h"

#include <utf8.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <iterator>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr std::string_view kByteOrderMark = "\ufeff";

bool is_continuation(char byte) { return (byte & 0xc0) == 0x80; }

// Where the comment that starts at `begin` ends: `begin` if none starts there, and kNone if it is
// never closed.
template <typename Char>
size_t end_of_comment(const std::basic_string<Char>& text, size_t begin) {
  const Char next = text[begin + 1];
  if (text[begin] == '#' || (text[begin] == '/' && next == '/')) {
    return std::min(text.find_first_of({Char{'\r'}, Char{'\n'}}, begin), text.size());
  }
  if (text[begin] != '/' || next != '*') return begin;
  const size_t close = text.find({Char{'*'}, Char{'/'}}, begin + 2);
  return close == kNone ? kNone : close + 2;
}

// Returns where a comment starts that is never closed, or kNone.
template <typename Char>
size_t blank_comments_and_trailing_commas(std::basic_string<Char>& text) {
  bool follows_value = false;  // Leaving out spaces and comments.
  size_t comma = kNone;        // The offset of the last character, if it is a comma after a value.
  for (size_t i = 0; i < text.size(); ++i) {
    const Char c = text[i];
    if (c == ' ' || c == '\t' || c == '\r' || c == '\n') continue;
    if (const size_t end = end_of_comment(text, i); end > i) {
      if (end == kNone) return i;
      for (; i < end; ++i) {
        if (text[i] != '\n' && text[i] != '\r') text[i] = ' ';
      }
      --i;
      continue;
    }
    if ((c == ']' || c == '}') && comma != kNone) text[comma] = ' ';
    comma = c == ',' && follows_value ? i : kNone;
    follows_value = c != ',' && c != ':' && c != '[' && c != '{';
    if (c != '"') continue;
    for (++i; i < text.size() && text[i] != '"'; ++i) {
      if (text[i] == '\\') ++i;
    }
  }
  return kNone;
}

std::string from_utf16(std::string_view bytes, bool big_endian, std::string_view origin) {
  if (bytes.size() % 2 != 0) refuse("{}: its UTF-16 text ends within a character", origin);
  std::u16string units(bytes.size() / 2, u'\0');
  std::memcpy(units.data(), bytes.data(), bytes.size());
  if (big_endian) {
    for (char16_t& unit : units) unit = __builtin_bswap16(unit);
  }
  units.erase(0, units.find_first_not_of(u'\ufeff'));
  // A comment may hold half of a surrogate pair. Other text may be a token, with any characters.
  if (std::ranges::any_of(units, [](char16_t unit) { return unit > 0x7f; })) {
    blank_comments_and_trailing_commas(units);
  }
  std::string out;
  try {
    utf8::utf16to8(units.begin(), units.end(), std::back_inserter(out));
  } catch (const utf8::exception&) {
    refuse("{}: {}: this is half of a UTF-16 character; save the file as UTF-8", origin,
           line_and_column(out, out.size()));
  }
  return out;
}

}  // namespace

// UTF-16 without a byte-order mark shows by a zero byte.
std::string to_utf8(std::string_view text, std::string_view origin) {
  const bool pair = text.size() >= 2;
  const bool big_endian = pair && (text.starts_with("\xfe\xff") || text[0] == 0);
  const bool little_endian = pair && (text.starts_with("\xff\xfe") || text[1] == 0);
  if (big_endian || little_endian) return from_utf16(text, big_endian, origin);
  while (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  return std::string(text);
}

std::string standardize_json(std::string_view text, std::string_view origin) {
  std::string out = to_utf8(text, origin);
  // The parser would take a NUL for the end, and overlook what follows.
  if (const size_t nul = out.find('\0'); nul != kNone) {
    refuse("{}: {}: found a NUL byte; JSON must be UTF-8 or UTF-16 text", origin,
           line_and_column(out, nul));
  }
  if (const size_t open = blank_comments_and_trailing_commas(out); open != kNone) {
    refuse("{}: {}: this comment is never closed", origin, line_and_column(out, open));
  }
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
