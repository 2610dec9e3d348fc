// A batch on disk: safetensors laid out as a KeyedJaggedTensor, or JSON for small trials.

#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "shardwright/core/batch.h"
#include "shardwright/formats/json.h"
#include "shardwright/formats/safetensors.h"

namespace shardwright {

// Either form, told apart by content. The batch owns its memory. Names, types and ranks of tensors
// are checked here; whether lengths, offsets and indices add up is checked when it is looked up.
Batch read_batch(const std::filesystem::path& path);

// The safetensors form, in a file that also has the tensors `others`.
Batch read_batch(const SafetensorsFile& file, std::span<const std::string> others);

// The JSON form. A key holds its bags, or an object that adds weights or says which bag each
// sample gets:
//
//   {"movie":   [[3], [4]],
//    "history": {"values": [[1, 5]], "weights": [[0.5, 2]], "inverse_indices": [0, 0]}}
//
// If any key has weights, the ids of the others weigh 1.
Batch parse_batch(const JsonValue& json);

// As safetensors. The batch is in host memory.
void write_batch(const std::filesystem::path& path, const Batch& batch);

}  // namespace shardwright
