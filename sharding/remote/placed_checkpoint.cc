#include "shardwright/sharding/remote/placed_checkpoint.h"

#include "shardwright/core/digest.h"
#include "shardwright/sharding/collective/fingerprint.h"

namespace shardwright {

PlacedCheckpoint::PlacedCheckpoint(LoadInputs inputs) : version(place_version(inputs)) {
  const auto completed = std::make_shared<Model>(std::move(inputs.model));
  readers = open_tables(*completed, inputs.source);
  state_data_types(*completed);
  model = completed;
  for (const TableReader& reader : readers) has_remapping.push_back(reader.has_remapping());
  digest = Digest()
               .add(digest_model(*model))
               .add(digest_plan(version.placement, version.topology))
               .add(version.topology.compute_device)
               .add(digest_weights(inputs.source, readers))
               .value();
}

}  // namespace shardwright
