#include "shardwright/tests/support/expect_unsharded.h"

#include <algorithm>

#include <gtest/gtest.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/quant/reference.h"

namespace shardwright {
namespace {

class BackwardsExecutor final : public Executor {
 public:
  explicit BackwardsExecutor(int threads) : threads_(threads) {}

  int concurrency() const override { return threads_; }
  void parallel_for(int64_t count, TaskRef task) override {
    while (count-- > 0) task(count);
  }

 private:
  int threads_;
};

// The key's bags, each as a sample.
Batch bags_as_samples(const Batch& batch, const std::string& key) {
  Batch single = select_key(batch, key);
  single.inverse_indices.reset();
  return single;
}

}  // namespace

void expect_unsharded(const Model& model, const WeightSource& weights, const Batch& batch,
                      const Outputs& outputs, const std::vector<bool>& reordered_tables) {
  const std::vector<ModelOutput> all = list_outputs(model);
  const std::vector<TableRef> tables = list_tables(model);
  const std::vector<NamedOutput> named = outputs.named();
  ASSERT_FALSE(named.empty());
  for (const NamedOutput& actual : named) {
    const auto output = std::ranges::find(all, actual.full_name, &ModelOutput::full_name);
    ASSERT_NE(output, all.end()) << actual.full_name;
    const std::string& key = tables[output->table].config->feature_names[output->feature];
    const Batch asked = outputs.layout->expand ? batch : bags_as_samples(batch, key);
    const Comparison comparison =
        compare_output(Reference(model, weights, asked).compute(*output), actual);
    const bool reordered = !reordered_tables.empty() && reordered_tables[output->table];
    EXPECT_EQ((reordered ? 0 : comparison.not_identical) + comparison.out_of_bound, 0)
        << comparison.first_fault;
  }
}

std::shared_ptr<Executor> backwards_executor(int threads) {
  return std::make_shared<BackwardsExecutor>(threads);
}

}  // namespace shardwright
