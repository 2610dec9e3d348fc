#include "shardwright/formats/json.h"

#include <algorithm>
#include <cctype>

#include <fmt/ranges.h>

#include "shardwright/core/text.h"
#include "shardwright/formats/json_document.h"
#include "shardwright/formats/sizes.h"

namespace shardwright {
namespace {

constexpr std::string_view kAbout = "about";

bool is_identifier(std::string_view key) {
  return !key.empty() && key.size() <= 64 && std::ranges::all_of(key, [](unsigned char c) {
    return c < 0x80 && (std::isalnum(c) != 0 || c == '_');
  });
}

}  // namespace

std::string JsonDocument::location(uint32_t index) const {
  std::string path;
  for (uint32_t parent = 0; parent != index;) {
    uint32_t child = parent + 1;
    size_t position = 0;
    for (; nodes[child].end <= index; child = nodes[child].end) ++position;
    const std::string_view key = view(nodes[child].key);
    if (std::holds_alternative<Array>(nodes[parent].value)) {
      path += fmt::format("[{}]", position);
    } else if (is_identifier(key)) {
      path.append(path.empty() ? "" : ".").append(key);
    } else {
      path += fmt::format("[{}]", in_quotes(key));
    }
    parent = child;
  }
  return path.empty() ? origin : origin + ": " + path;
}

template <typename T>
const T* JsonValue::get_if() const {
  return std::get_if<T>(&document_->nodes[index_].value);
}

bool JsonValue::is_null() const { return get_if<std::monostate>() != nullptr; }
bool JsonValue::is_string() const { return get_if<JsonDocument::Text>() != nullptr; }
bool JsonValue::is_array() const { return get_if<JsonDocument::Array>() != nullptr; }
bool JsonValue::is_object() const { return get_if<JsonDocument::Object>() != nullptr; }
bool JsonValue::is_number() const {
  return get_if<int64_t>() != nullptr || get_if<double>() != nullptr;
}

bool JsonValue::as_bool() const {
  if (const bool* value = get_if<bool>()) return *value;
  reject_as_not(is_string() ? "true or false without quotes" : "true or false");
}

int64_t JsonValue::as_int64(int64_t least, int64_t most) const {
  const int64_t* value = get_if<int64_t>();
  if (value != nullptr && *value >= least && *value <= most) return *value;
  using Limits = std::numeric_limits<int64_t>;
  if (!is_number()) reject_as_not(is_string() ? "a whole number without quotes" : "a whole number");
  if (most < Limits::max()) reject_as_not(fmt::format("a whole number from {} to {}", least, most));
  if (least == Limits::min()) reject_as_not("a whole number that fits in 64 bits");
  reject_as_not(fmt::format("a whole number from {} to 2^63 - 1", least));
}

int JsonValue::as_int(int least, int most) const { return static_cast<int>(as_int64(least, most)); }

double JsonValue::as_double() const {
  if (const int64_t* value = get_if<int64_t>()) return static_cast<double>(*value);
  if (const double* value = get_if<double>()) return *value;
  reject_as_not(is_string() ? "a number without quotes" : "a number");
}

std::string JsonValue::as_string() const {
  if (const auto* text = get_if<JsonDocument::Text>()) return std::string(document_->view(*text));
  reject_as_not("text in quotes");
}

int64_t JsonValue::as_size() const {
  if (is_number()) return as_int64(0);
  if (!is_string()) reject_as_not("a number of bytes, or text such as \"80GiB\"");
  try {
    return parse_size(as_string());
  } catch (const Error& error) {
    reject("{}", error.what());
  }
}

size_t JsonValue::as_one_of(std::span<const char* const> words) const {
  const std::string word = is_string() ? as_string() : "";
  for (size_t i = 0; i < words.size(); ++i) {
    if (equal_ignoring_case(word, words[i])) return i;
  }
  const std::vector<std::string_view> candidates(words.begin(), words.end());
  reject("expected one of {}, but found {}{}", fmt::join(candidates, ", "), describe(),
         did_you_mean(word, candidates));
}

std::vector<JsonValue> JsonValue::children() const {
  const auto& nodes = document_->nodes;
  std::vector<JsonValue> values;
  for (uint32_t child = index_ + 1; child < nodes[index_].end; child = nodes[child].end) {
    values.push_back({document_, child});
  }
  return values;
}

std::vector<JsonValue> JsonValue::elements() const {
  if (!is_array()) reject_as_not("a list");
  return children();
}

std::vector<std::string> JsonValue::as_strings() const {
  return as_list([](const JsonValue& element) { return element.as_string(); });
}

std::vector<JsonValue> JsonValue::members() const {
  if (!is_object()) reject_as_not("an object");
  return children();
}

std::vector<JsonValue> JsonValue::named_members() const {
  std::vector<JsonValue> values = members();
  std::erase_if(values, [](const JsonValue& v) { return v.key() == kAbout && v.is_string(); });
  return values;
}

std::string_view JsonValue::key() const { return document_->view(document_->nodes[index_].key); }

std::optional<JsonValue> JsonValue::find(std::string_view key) const {
  if (!is_object()) reject_as_not("an object");
  const auto& nodes = document_->nodes;
  for (uint32_t child = index_ + 1; child < nodes[index_].end; child = nodes[child].end) {
    if (document_->view(nodes[child].key) != key) continue;
    JsonValue member(document_, child);
    if (!member.is_null()) return member;
  }
  return std::nullopt;
}

JsonValue JsonValue::at(std::string_view key) const {
  if (std::optional<JsonValue> member = find(key)) return *std::move(member);
  reject("{} is required", in_quotes(key));
}

void JsonValue::check_keys(std::span<const std::string_view> allowed) const {
  for (const JsonValue& member : members()) {
    if (member.key() == kAbout || std::ranges::count(allowed, member.key()) > 0) continue;
    reject("unknown key {}; the nearest valid key is {} (allowed: {}, about)",
           in_quotes(member.key()), in_quotes(nearest_word(member.key(), allowed)),
           fmt::join(allowed, ", "));
  }
}

void JsonValue::check_version() const {
  const std::optional<JsonValue> version = find("version");
  if (version && version->as_int64(1) > kFormatVersion) {
    reject("version {} needs a newer Shardwright; this one reads version {}", version->as_int64(),
           kFormatVersion);
  }
}

std::string JsonValue::location() const { return document_->location(index_); }

std::string JsonValue::describe() const {
  if (const bool* value = get_if<bool>()) return *value ? "true" : "false";
  if (const int64_t* value = get_if<int64_t>()) return std::to_string(*value);
  if (const double* value = get_if<double>()) return fmt::format("{}", *value);
  if (is_string()) return "the text " + in_quotes(as_string());
  if (is_array()) return "a list";
  return is_object() ? "an object" : "null";
}

void JsonValue::reject_as_not(std::string_view what) const {
  reject("expected {}, but found {}", what, describe());
}

void JsonValue::throw_rejection(fmt::string_view format, fmt::format_args args) const {
  refuse("{}: {}", location(), fmt::vformat(format, args));
}

}  // namespace shardwright
