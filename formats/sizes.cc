#include "shardwright/formats/sizes.h"

#include <charconv>
#include <cmath>
#include <optional>
#include <string>

#include "shardwright/core/error.h"
#include "shardwright/core/text.h"

namespace shardwright {
namespace {

std::string_view trim(std::string_view text) {
  for (const std::string_view space : {" ", "\t", "\u00a0", "\u202f", " "}) {
    while (text.starts_with(space)) text.remove_prefix(space.size());
    while (text.ends_with(space)) text.remove_suffix(space.size());
  }
  return text;
}

std::optional<int64_t> unit_bytes(std::string_view unit) {
  if (unit.empty() || equal_ignoring_case(unit, "B")) return 1;
  int64_t decimal = 1;
  int64_t binary = 1;
  for (const std::string prefix : {"K", "M", "G", "T", "P"}) {
    decimal *= 1000;
    binary *= 1024;
    if (equal_ignoring_case(unit, prefix + "B")) return decimal;
    if (equal_ignoring_case(unit, prefix + "iB") || equal_ignoring_case(unit, prefix + "i")) {
      return binary;
    }
  }
  return std::nullopt;
}

}  // namespace

void refuse_thousands_point(std::string_view number) {
  const size_t point = number.find('.');
  if (point < 1 || point > 3 || number.size() != point + 4 || number.starts_with('0') ||
      number.find_first_not_of("0123456789", point + 1) != number.npos) {
    return;
  }
  refuse("{} could be {} or {}{}; write it without the point", in_quotes(number),
         number.substr(0, point), number.substr(0, point), number.substr(point + 1));
}

int64_t parse_size(std::string_view text) {
  const std::string trimmed(trim(text));
  const char* const end = trimmed.data() + trimmed.size();
  long double number = 0;  // Wide enough for every int64_t.
  const auto [unit_start, error] = std::from_chars(trimmed.data(), end, number);
  const std::optional<int64_t> unit = unit_bytes(trim({unit_start, end}));
  if (error != std::errc() || !unit || !(number >= 0) ||
      (*unit == 1 && number != std::floor(number))) {
    refuse("{} is not a size; write whole bytes, or a number with a unit, such as 80GiB or 1.5 TB",
           in_quotes(text));
  }
  if (*unit == 1) refuse_thousands_point({trimmed.data(), unit_start});
  const long double bytes = std::round(number * static_cast<long double>(*unit));
  if (bytes >= 0x1p63L) refuse("{} is too large; a size must be below 2^63 bytes", in_quotes(text));
  return static_cast<int64_t>(bytes);
}

}  // namespace shardwright
