#pragma once

#include "shardwright/core/model.h"
#include "shardwright/formats/safetensors.h"

namespace shardwright {

// `model`, completed, with any data_type that it leaves unstated taken from the config in the
// checkpoint's metadata. Throws if the two disagree on anything that could change an answer; they
// may differ in pooling factors, batch sizes, constraints and which tables they list.
Model reconcile_with_checkpoint(Model model, const SafetensorsFile& checkpoint);

// Throws likewise, except that the checkpoint's tables may have other numbers of rows.
void reconcile_for_reload(const Model& model, const SafetensorsFile& checkpoint);

// Gives a table without an id_map the one that the checkpoint's config states. Returns a warning
// for each table that still has none, although the checkpoint holds a map's tensors for it.
std::vector<std::string> adopt_id_maps(Model& model, const SafetensorsFile& checkpoint);

}  // namespace shardwright
