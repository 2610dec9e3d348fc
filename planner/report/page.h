// What the web pages have in common. A page loads nothing from elsewhere.

#pragma once

#include <string>
#include <string_view>

namespace shardwright {

std::string escape_html(std::string_view text);

// A line of a <dl>. The label is markup, and the text is not.
std::string html_fact(std::string_view label, std::string_view text);

// Both are markup.
std::string html_page(std::string_view title, std::string_view body);

}  // namespace shardwright
