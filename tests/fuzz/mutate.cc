#include "shardwright/tests/fuzz/mutate.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstring>
#include <vector>

namespace shardwright {
namespace {

// clang-format off
constexpr auto kNumbers = std::to_array<std::string_view>({
    "0", "1", "2", "3", "4", "7", "8", "16", "33", "-1", "-2", "-0", "0.5", "1e-320", "1e9", "1e308", "1e999",
    "4096", "65535", "65537", "1000001", "2147483647", "2147483648", "-2147483648", "4294967296",
    "1152921504606846976", "9223372036854775807", "9223372036854775808", "-9223372036854775808"});
constexpr auto kValues = std::to_array<std::string_view>({
    "null", "true", "[]", "{}", "[[]]", "[0, 0]", R"("")", R"("about")", R"("*")", R"("[")", R"("a\u0000b")",
    R"("\u001b[2J")", R"("\ud800")", R"("é/名 .@")", R"("..")", R"("/")", R"("8191PiB")", R"("nan")", R"("1e-9GB")",
    R"("INT2")", R"("FP32")", R"("NONE")", R"("F16")", R"("BF16")", R"("I32")", R"("I64")", R"("U8")", R"("F4")",
    R"("table_wise")", R"("row_wise")", R"("column_wise")", R"("replicated")", R"("cpu")", R"("same_batch")"});
// clang-format on
constexpr auto kWords = std::to_array<int64_t>(
    {0, 1, 2, -1, -2, INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN, 0x7c00, 0x7bff7bff, 0x7fc00000});

template <typename List>
auto pick(const List& list, Random& random) {
  return list[random.between(0, std::ssize(list) - 1)];
}

struct Range {
  size_t begin;
  size_t size;
};

// The strings, words, lists and objects of text that need not be valid.
std::vector<Range> find_values(std::string_view text) {
  std::vector<Range> values;
  std::vector<size_t> open;
  for (size_t i = 0; i < text.size(); ++i) {
    const size_t begin = i;
    if (text[i] == '[' || text[i] == '{') {
      open.push_back(i);
    } else if ((text[i] == ']' || text[i] == '}') && !open.empty()) {
      values.push_back({open.back(), i + 1 - open.back()});
      open.pop_back();
    } else if (text[i] == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
      values.push_back({begin, std::min(i + 1, text.size()) - begin});
    } else if (text[i] == '-' || std::isalnum(static_cast<unsigned char>(text[i])) != 0) {
      i = std::min(text.find_first_of(",]} \n", i), text.size()) - 1;
      values.push_back({begin, i + 1 - begin});
    }
  }
  return values;
}

std::string mutate_bytes(std::string bytes, Random& random) {
  constexpr std::string_view kLikely = "0123456789-e.,:\"[]{}/*#\\ ";
  const auto at = static_cast<size_t>(random.between(0, std::ssize(bytes)));
  const char byte = random.chance(0.3) ? static_cast<char>(random.bits()) : pick(kLikely, random);
  if (random.chance(0.1)) return bytes.substr(0, at);
  return bytes.replace(at, random.between(0, 2), random.between(0, 2), byte);
}

// Also one within a string, as the metadata of a checkpoint has them.
std::string mutate_number(std::string text, Random& random) {
  constexpr const char* kDigits = "0123456789";
  const size_t digit = text.find_first_of(kDigits, random.between(0, std::ssize(text)));
  if (digit == std::string::npos) return text;
  const size_t begin = text.find_last_not_of(kDigits, digit) + 1;
  return text.replace(begin, text.find_first_not_of(kDigits, digit) - begin,
                      pick(kNumbers, random));
}

// With its value if it is a key, and with the comma after it.
Range whole_entry(std::string_view text, const std::vector<Range>& values, Range range) {
  size_t end = range.begin + range.size;
  if (text.substr(end).starts_with(':')) {
    const auto value =
        std::ranges::find(values, text.find_first_not_of(' ', end + 1), &Range::begin);
    if (value != values.end()) end = value->begin + value->size;
  }
  return {range.begin, end + (text.substr(end).starts_with(',') ? 1 : 0) - range.begin};
}

}  // namespace

std::string mutate_json(std::string text, std::string_view donor, Random& random) {
  const std::vector<Range> values = find_values(text);
  const int64_t edit = random.between(0, 9);
  if (edit == 0 || values.empty()) return mutate_bytes(std::move(text), random);
  if (edit <= 3) return mutate_number(std::move(text), random);
  const Range range = pick(values, random);
  if (edit == 4) return text.replace(range.begin, range.size, pick(kValues, random));
  const Range entry = whole_entry(text, values, range);
  if (edit <= 6) return text.erase(entry.begin, entry.size);

  const std::string source(random.chance(0.7) ? text : donor);
  const std::vector<Range> others = find_values(source);
  if (edit == 7) {
    const Range other = pick(others, random);
    return text.replace(range.begin, range.size, source, other.begin, other.size);
  }
  const Range other = edit == 8 ? whole_entry(source, others, pick(others, random)) : entry;
  const std::string added = (edit == 8 ? source : text).substr(other.begin, other.size);
  return text.insert(range.begin, added + (added.ends_with(',') ? "" : ","));
}

std::string mutate_safetensors(std::string bytes, std::string_view donor, Random& random) {
  uint64_t length = UINT64_MAX;
  if (bytes.size() >= sizeof length) std::memcpy(&length, bytes.data(), sizeof length);
  if (random.chance(0.1) || length >= bytes.size() - sizeof length) {
    return mutate_bytes(std::move(bytes), random);
  }
  std::string header = bytes.substr(sizeof length, length);
  std::string data = bytes.substr(sizeof length + length);
  if (random.chance(0.6)) {
    header = mutate_json(std::move(header), donor, random);
  } else {
    const int64_t word = pick(kWords, random);
    const size_t width = size_t{2} << random.between(0, 2);
    const size_t at = random.between(0, std::ssize(data)) / width * width;
    std::memcpy(data.data() + at, &word, std::min(width, data.size() - at));
  }
  length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

}  // namespace shardwright
