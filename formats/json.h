// Reads JSON: tolerant of how it was saved, strict about what it says.
//
//   const JsonValue table = parse_json(R"({"name": "movie", "rows": 4e7})", "example");
//   table.check_keys({"name", "rows", "dim"});
//   const int64_t rows = table.at("rows").as_int64(1);
//   if (const auto dim = table.find("dim")) use(dim->as_int(1, 4096));
//
// Every error is kInvalidInput, and names the file and the line or JSON path.

#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "shardwright/core/enum_names.h"
#include "shardwright/core/error.h"

namespace shardwright {

struct JsonDocument;

// The `version` of the files that Shardwright writes, and the newest that it reads.
inline constexpr int kFormatVersion = 1;

// A value in a document, which it keeps alive. Immutable, and cheap to copy. Asking for a type that
// the value does not have is an error.
class JsonValue {
 public:
  bool is_null() const;
  bool is_number() const;
  bool is_string() const;
  bool is_array() const;
  bool is_object() const;

  bool as_bool() const;
  // Exact, and however it is written: 4e7 and 40000000.0 are whole numbers.
  int64_t as_int64(int64_t least = std::numeric_limits<int64_t>::min(),
                   int64_t most = std::numeric_limits<int64_t>::max()) const;
  int as_int(int least = std::numeric_limits<int>::min(),
             int most = std::numeric_limits<int>::max()) const;
  double as_double() const;
  std::string as_string() const;
  // Bytes, from a whole number or from text that parse_size() takes.
  int64_t as_size() const;
  // The index of this string among `words`. Case does not matter.
  size_t as_one_of(std::span<const char* const> words) const;
  template <NamedEnum E>
  E as_enum() const {
    return static_cast<E>(as_one_of(enum_names(E{})));
  }

  std::vector<JsonValue> elements() const;
  // An array's elements, each through `convert`.
  template <typename Convert>
  auto as_list(const Convert& convert) const {
    std::vector<std::invoke_result_t<Convert, const JsonValue&>> list;
    for (const JsonValue& element : elements()) list.push_back(convert(element));
    return list;
  }
  std::vector<std::string> as_strings() const;

  // An object's members in the order of the file.
  std::vector<JsonValue> members() const;
  // The same without an `about` text, for an object whose keys are names. A member called "about"
  // that is not a string is kept.
  std::vector<JsonValue> named_members() const;
  // This member's key. Valid while the document is.
  std::string_view key() const;

  // A member that is null counts as absent. These take time in proportion to the object's size.
  std::optional<JsonValue> find(std::string_view key) const;
  JsonValue at(std::string_view key) const;

  // Refuses a key that is neither `about` nor one of these, and names the nearest that is.
  void check_keys(std::span<const std::string_view> allowed) const;
  void check_keys(std::initializer_list<std::string_view> allowed) const {
    check_keys(std::span(allowed.begin(), allowed.size()));
  }
  // Refuses a `version` above kFormatVersion. Call it first: a newer file may have unknown keys.
  void check_version() const;

  // "model.json: tables[2].name". Slow.
  std::string location() const;
  // Throws "<location>: <message>".
  template <typename... Args>
  [[noreturn]] void reject(fmt::format_string<Args...> format, Args&&... args) const {
    throw_rejection(format.str, fmt::make_format_args(args...));
  }
  // Throws "<location>: expected <what>, but found <this value>".
  [[noreturn]] void reject_as_not(std::string_view what) const;

 private:
  friend JsonValue parse_json(std::string_view text, std::string_view origin);

  JsonValue(std::shared_ptr<const JsonDocument> document, uint32_t index)
      : document_(std::move(document)), index_(index) {}

  template <typename T>
  const T* get_if() const;
  std::vector<JsonValue> children() const;
  std::string describe() const;
  [[noreturn]] void throw_rejection(fmt::string_view format, fmt::format_args args) const;

  std::shared_ptr<const JsonDocument> document_;
  uint32_t index_;
};

// Takes UTF-8 or UTF-16, with or without a byte-order mark, any line ending, //, /* */ and #
// comments, and trailing commas. Refuses a repeated key, and text past the limits of size and
// nesting. `origin` names the text in errors.
JsonValue parse_json(std::string_view text, std::string_view origin);

// `path` may be a pipe.
JsonValue read_json_file(const std::filesystem::path& path);

}  // namespace shardwright
