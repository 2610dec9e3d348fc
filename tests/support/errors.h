#pragma once

#include <string>

#include "shardwright/core/error.h"

namespace shardwright {

// The message with which `action` refuses its input. If it does anything else, text that says so.
template <typename Action>
std::string refusal(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.kind() == ErrorKind::kInvalidInput ? error.what() : "<another kind of error>";
  }
  return "<not refused>";
}

// The same for ErrorKind::kUnavailable.
template <typename Action>
std::string outage(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.kind() == ErrorKind::kUnavailable ? error.what() : "<another kind of error>";
  }
  return "<no error>";
}

}  // namespace shardwright
