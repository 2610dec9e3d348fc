// From JSON as editors and shells save it to JSON as the standard has it.

#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace shardwright {

// UTF-8 without a byte-order mark, from text that starts with an ASCII character.
std::string to_utf8(std::string_view text, std::string_view origin);

// Converts to UTF-8, and turns comments and trailing commas into spaces,
// so that lines and columns stay what they were. `origin` names the text in errors.
std::string standardize_json(std::string_view text, std::string_view origin);

// "line 3, column 14", for the character at `offset`.
std::string line_and_column(std::string_view text, size_t offset);

}  // namespace shardwright
