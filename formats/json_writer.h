// Writes JSON that people can read and diff. The same calls always give the same bytes.
//
//   JsonWriter json;                                             {
//   json.begin_object().field("version", 1);                       "version": 1,
//   json.key("shards").begin_array();                              "shards": [
//   json.begin_object(JsonLayout::kOneLine);
//   json.field("sizes", std::array{10, 16}).end();                   {"sizes": [10, 16]}
//   json.end();                                                    ]
//   std::string text = json.end().finish();                      }

#pragma once

#include <concepts>
#include <cstdint>
#include <iterator>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "shardwright/core/enum_names.h"

namespace shardwright {

enum class JsonLayout {
  kLines,  // A line for each element, unless the container is within a kOneLine.
  kOneLine,
};

class JsonWriter {
 public:
  JsonWriter& begin_object(JsonLayout layout = JsonLayout::kLines) { return begin('{', layout); }
  JsonWriter& begin_array(JsonLayout layout = JsonLayout::kLines) { return begin('[', layout); }
  // Closes the innermost object or array.
  JsonWriter& end();

  // Comes before each value or container in an object.
  JsonWriter& key(std::string_view name);

  JsonWriter& null() { return literal("null"); }

  // A bool, a number, text, a named enum, an optional (null if empty), or a range of these, which
  // takes one line. A double gets the fewest digits that read back the same, or null if it is not
  // finite. Bytes that are not UTF-8 become U+FFFD.
  template <typename T>
  JsonWriter& value(const T& item) {
    if constexpr (std::same_as<T, bool>) {
      return literal(item ? "true" : "false");
    } else if constexpr (std::integral<T>) {
      return literal(std::to_string(item));
    } else if constexpr (std::floating_point<T>) {
      return real(item);
    } else if constexpr (std::convertible_to<const T&, std::string_view>) {
      return text(item);
    } else if constexpr (NamedEnum<T>) {
      return text(name_of(item));
    } else if constexpr (requires { item.has_value(); }) {
      return item ? value(*item) : null();
    } else {
      begin_array(JsonLayout::kOneLine);
      for (const auto& element : item) value(element);
      return end();
    }
  }

  template <typename T>
  JsonWriter& field(std::string_view name, const T& item) {
    return key(name).value(item);
  }
  // Writes nothing if `item` is empty.
  template <typename T>
  JsonWriter& optional_field(std::string_view name, const std::optional<T>& item) {
    return item ? field(name, *item) : *this;
  }

  // Hands over the text. If it has several lines, it ends with a line break.
  std::string finish();

 private:
  struct Container {
    char closer;
    bool one_line;
    bool empty = true;
  };

  JsonWriter& begin(char opener, JsonLayout layout);
  JsonWriter& literal(std::string_view token);
  JsonWriter& real(double number);
  JsonWriter& text(std::string_view characters);
  void start_item();
  void break_line();

  std::string out_;
  std::vector<Container> open_;
  bool after_key_ = false;
};

}  // namespace shardwright
