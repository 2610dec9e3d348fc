// A fleet's size as text, as JSON, and as one self-contained web page.

#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardwright/server/capacity/capacity.h"

namespace shardwright::server {

// Labels and sentences, which the text and the page share.
std::vector<std::pair<std::string_view, std::string>> list_facts(const Capacity& capacity);

std::string summarize_capacity(const Capacity& capacity);
std::string capacity_json(const Capacity& capacity);
std::string capacity_html(const Capacity& capacity);

}  // namespace shardwright::server
