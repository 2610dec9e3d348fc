// Small random changes to a file. Most keep its syntax, so that they reach what lies behind the
// parser: a number becomes an extreme one, or a value is dropped, repeated or put in another's
// place.

#pragma once

#include <string>
#include <string_view>

#include "shardwright/core/random.h"

namespace shardwright {

// Values are also taken from `donor`, which is JSON.
std::string mutate_json(std::string text, std::string_view donor, Random& random);

// Changes the header, the JSON within its metadata, or the tensors' bytes.
std::string mutate_safetensors(std::string bytes, std::string_view donor, Random& random);

}  // namespace shardwright
