// The parsed form behind JsonValue. Only the two files that build and read it include this.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace shardwright {

// Values lie in one array, in the order of the text, so a container's children follow it:
//
//   {"a": [1, 2], "b": 3}      index   0       1      2  3  4
//                              value   object  array  1  2  3
//                              end     5       4      3  4  5
struct JsonDocument {
  // A range of `strings`. 32 bits are enough under kMaxJsonBytes.
  struct Text {
    uint32_t offset = 0;
    uint32_t size = 0;
  };
  struct Array {};
  struct Object {};

  struct Node {
    // A number is an int64_t whenever it can be, however it was written.
    std::variant<std::monostate, bool, int64_t, double, Text, Array, Object> value;
    Text key;          // Within an object.
    uint32_t end = 0;  // The index after the last descendant.
  };

  std::string_view view(Text text) const { return {strings.data() + text.offset, text.size}; }

  // "model.json: tables[2].name". Takes time in proportion to the document, so it is for errors.
  std::string location(uint32_t index) const;

  std::string origin;
  std::string strings;
  std::vector<Node> nodes;
};

}  // namespace shardwright
