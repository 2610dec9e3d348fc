#include "shardwright/planner/report/page.h"

#include <fmt/format.h>

#include "shardwright/planner/report/page_assets.h"

namespace shardwright {

std::string escape_html(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    const bool is_markup = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    escaped += is_markup ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return escaped;
}

std::string html_fact(std::string_view label, std::string_view text) {
  return fmt::format("<dt>{}</dt><dd>{}</dd>\n", label, escape_html(text));
}

std::string html_page(std::string_view title, std::string_view body) {
  return fmt::format(R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>{0}</title>
<style>{1}</style>
<h1>{0}</h1>
{2}</html>
)",
                     title, kPageStyle, body);
}

}  // namespace shardwright
