// torch.compile, DDP, FSDP, activation checkpointing, TorchRec and Lightning each wrap a module,
// and so add a part to the dotted names of all that it holds: "_orig_mod.ebc", "module.ebc". A name
// means the same with such parts as without.

#pragma once

#include <span>
#include <string>
#include <string_view>
#include <unordered_map>

namespace shardwright {

enum class Wrappers {
  kCertain,  // Parts that only a wrapper has, such as "_orig_mod".
  kAll,      // "module" and "model" too, which could also be the user's own names.
};

std::string without_wrappers(std::string_view name, Wrappers which = Wrappers::kAll);

// For each wanted name that is not given, the given one that differs from it only in wrappers, if
// there is one. A given name that is wanted stands for no other. Throws if a match is in doubt.
std::unordered_map<std::string, std::string> match_wrapped_names(
    std::span<const std::string> wanted, std::span<const std::string> given);

}  // namespace shardwright
