// parse_json() and read_json_file(). This is the one file that includes nlohmann/json, whose parser
// feeds a JsonDocument: its own tree would hide repeated keys and round 9007199254740993.0.

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include <nlohmann/json.hpp>

#include "shardwright/core/limits.h"
#include "shardwright/core/text.h"
#include "shardwright/formats/input_file.h"
#include "shardwright/formats/json.h"
#include "shardwright/formats/json_document.h"
#include "shardwright/formats/json_text.h"

namespace shardwright {
namespace {

constexpr size_t kNone = std::string_view::npos;

// The reason in one of nlohmann's messages, which read "[id] parse error at <position>: syntax
// error while parsing <what> - <reason>; last read: '<token>'; expected <token>".
std::string reason_of(std::string_view message) {
  if (message.find("out_of_range") != kNone) return "this number is too large";
  if (message.find("UTF-8") != kNone) return "this is not UTF-8; save the file as UTF-8";
  if (const size_t dash = message.find(" - "); dash != kNone) message.remove_prefix(dash + 3);
  message = message.substr(0, message.find("; last read"));
  if (message.starts_with("unexpected end of input")) return "the text ends too early";
  if (message == "invalid literal") {
    return "expected JSON: text in double quotes, a number, true, false, null or punctuation";
  }
  return printable(message);
}

// The reason in plainer words, if `rest` starts with something that Python or a web page left.
std::string_view familiar_reason(std::string_view rest) {
  constexpr std::array<std::array<std::string_view, 2>, 8> kReasons = {{
      {"NaN", "a number must be finite"},
      {"Infinity", "a number must be finite"},
      {"True", "write true"},
      {"False", "write false"},
      {"None", "write null"},
      {"'", "text takes double quotes; in Python, write the file with json.dump"},
      {"\u201c", "text takes straight double quotes"},
      {"```", "remove this Markdown fence"},
  }};
  for (const auto& [start, reason] : kReasons) {
    if (rest.starts_with(start)) return reason;
  }
  return {};
}

// The rest of the line from `offset`, if it is plain ASCII.
std::string excerpt(std::string_view text, size_t offset) {
  const std::string_view rest = text.substr(offset, 24);
  const auto end = std::ranges::find_if(rest, [](unsigned char c) { return c < ' ' || c > '~'; });
  return end == rest.begin() ? "" : ", at " + in_quotes({rest.begin(), end});
}

// Receives nlohmann's SAX events.
class DocumentBuilder {
 public:
  DocumentBuilder(JsonDocument& document, std::string_view text)
      : document_(document), text_(text) {}

  bool null() { return add(std::monostate()); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) {
    return value <= INT64_MAX ? add(static_cast<int64_t>(value)) : add(static_cast<double>(value));
  }
  bool number_float(double value, const std::string& token) {
    if (value != std::floor(value)) return add(value);
    long double exact = 0;  // Wide enough for every int64_t.
    const auto error = std::from_chars(token.data(), token.data() + token.size(), exact).ec;
    const bool whole =
        error == std::errc() && exact == std::floor(exact) && std::fabs(exact) < 0x1p63L;
    return whole ? add(static_cast<int64_t>(exact)) : add(value);
  }
  bool string(const std::string& value) { return add(store(value)); }
  bool binary(const nlohmann::json::binary_t&) { return false; }  // Text has none.
  bool key(const std::string& value) {
    key_ = store(value);
    return true;
  }

  bool start_array(size_t) { return open(JsonDocument::Array()); }
  bool start_object(size_t) { return open(JsonDocument::Object()); }
  bool end_array() { return close(); }
  bool end_object() {
    check_repeats(open_.back());
    return close();
  }

  bool parse_error(size_t bytes_read, const std::string&, const nlohmann::json::exception& error) {
    const size_t offset = std::min(bytes_read - 1, text_.size());
    const std::string_view familiar = familiar_reason(text_.substr(offset));
    refuse("{}: {}{}: {}", document_.origin, line_and_column(text_, offset), excerpt(text_, offset),
           familiar.empty() ? reason_of(error.what()) : std::string(familiar));
  }

 private:
  uint32_t node_count() const { return static_cast<uint32_t>(document_.nodes.size()); }

  JsonDocument::Text store(std::string_view text) {
    const auto offset = static_cast<uint32_t>(document_.strings.size());
    document_.strings += text;
    return {offset, static_cast<uint32_t>(text.size())};
  }

  template <typename T>
  bool add(T value) {
    document_.nodes.push_back({value, std::exchange(key_, {}), node_count() + 1});
    return true;
  }

  template <typename Container>
  bool open(Container container) {
    if (std::ssize(open_) == kMaxJsonDepth) {
      refuse("{}: lists and objects are nested deeper than the limit of {}", document_.origin,
             kMaxJsonDepth);
    }
    open_.push_back(node_count());
    return add(container);
  }

  bool close() {
    document_.nodes[open_.back()].end = node_count();
    open_.pop_back();
    return true;
  }

  void check_repeats(uint32_t object) {
    keys_.clear();
    for (uint32_t child = object + 1; child < node_count(); child = document_.nodes[child].end) {
      keys_.push_back(document_.view(document_.nodes[child].key));
    }
    std::ranges::sort(keys_);
    const auto repeat = std::ranges::adjacent_find(keys_);
    if (repeat == keys_.end()) return;
    while (!open_.empty()) close();  // location() needs every container's end.
    refuse("{}: the key {} is repeated; keep one", document_.location(object), in_quotes(*repeat));
  }

  JsonDocument& document_;
  std::string_view text_;
  JsonDocument::Text key_;              // For the next value.
  std::vector<uint32_t> open_;          // Unfinished containers, outermost first.
  std::vector<std::string_view> keys_;  // Scratch.
};

}  // namespace

JsonValue parse_json(std::string_view text, std::string_view origin) {
  auto document = std::make_shared<JsonDocument>();
  document->origin = printable(origin);
  if (std::ssize(text) > kMaxJsonBytes) {
    refuse("{} exceeds the limit of {}", document->origin, format_bytes(kMaxJsonBytes));
  }
  if (const std::string_view kind = recognize_file(text); !kind.empty()) {
    refuse("{} is not JSON; it looks like {}", document->origin, kind);
  }
  const std::string standard = standardize_json(text, document->origin);
  if (standard.find_first_not_of(" \t\r\n") == kNone) {
    refuse("{} is empty, but should hold JSON", document->origin);
  }
  DocumentBuilder builder(*document, standard);
  nlohmann::json::sax_parse(standard, &builder);
  return {std::move(document), 0};
}

JsonValue read_json_file(const std::filesystem::path& path) {
  return parse_json(read_whole_file(path, kMaxJsonBytes), path.native());
}

}  // namespace shardwright
