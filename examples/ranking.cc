// Ranks candidates for one user, without LibTorch. The user's history is sent and looked up once,
// however many candidates there are.
//
//   tools/bazel run //examples:ranking

#include <cmath>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <string>
#include <vector>

#include "shardwright/core/batch_ops.h"
#include "shardwright/inference/memory_weights.h"
#include "shardwright/inference/shard.h"

namespace sw = shardwright;

namespace {

constexpr int64_t kMovies = 100;
constexpr int64_t kDim = 2;

// A server would call sw::shard_quant_model("model.safetensors", options) instead.
sw::ShardedModel load_model() {
  const sw::TableConfig movie{.name = "movie",
                              .num_embeddings = kMovies,
                              .embedding_dim = kDim,
                              .feature_names = {"history", "candidate"},
                              .pooling = sw::Pooling::kMean,
                              .pooling_factors = {30, 1},
                              .batch_sizes = {1, 512}};
  // Movies lie on a half circle, so those with close ids are alike.
  const sw::Tensor rows = sw::Tensor::matrix(sw::ScalarType::kFloat32, kMovies, kDim);
  for (int64_t id = 0; id < kMovies; ++id) {
    const float angle = 3.14F * static_cast<float>(id) / kMovies;
    rows.view.as<float>()[id * kDim] = std::cos(angle);
    rows.view.as<float>()[id * kDim + 1] = std::sin(angle);
  }
  sw::MemoryWeights weights;
  weights.add("ebc.embedding_bags.movie.weight", rows);
  const sw::Model model{.modules = {{.path = "ebc", .tables = {movie}}}};
  return sw::shard_quant_model(model, weights, {.topology = {.world_size = 2}}).model;
}

bool run() {
  const sw::ShardedModel model = load_model();

  const std::vector<std::vector<int64_t>> candidates = {{5}, {95}, {41}, {70}};
  const std::vector<std::string> request_keys = {"history"};
  const std::vector<int64_t> candidate_counts = {std::ssize(candidates)};
  const sw::Batch batch = sw::broadcast_requests(
      sw::make_batch({{"history", {{38, 40, 45}}}, {"candidate", candidates}}), request_keys,
      candidate_counts);

  const sw::Outputs outputs = model.forward(batch);
  const sw::TensorView user = outputs.at("history").values;  // A row for each candidate.
  const sw::TensorView item = outputs.at("candidate").values;
  std::vector<float> scores(candidates.size());
  for (int64_t c = 0; c < item.rows(); ++c) {
    for (int64_t d = 0; d < kDim; ++d) scores[c] += float_at(user, c, d) * float_at(item, c, d);
    std::cout << "movie " << candidates[c].front() << ": " << scores[c] << '\n';
  }
  // The nearer to the history's middle, the better.
  return scores[2] > scores[3] && scores[3] > scores[0] && scores[0] > scores[1];
}

}  // namespace

int main() {
  try {
    return run() ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
