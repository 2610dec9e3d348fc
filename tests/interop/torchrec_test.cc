// Holds Shardwright to what real TorchRec did with the models in fixtures/.
// tools/interop/make_fixtures.py writes them, and describes a folder.

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "shardwright/formats/batch_file.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/inference/quantize.h"
#include "shardwright/inference/shard.h"
#include "shardwright/quant/reference.h"
#include "shardwright/tests/support/errors.h"

namespace shardwright {
namespace {

namespace fs = std::filesystem;

fs::path fixtures() { return "tests/interop/fixtures"; }

// The names in `folder` that start with `prefix`, sorted.
std::vector<std::string> names_in(const fs::path& folder, const std::string& prefix = "") {
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(prefix)) names.push_back(name);
  }
  std::ranges::sort(names);
  return names;
}

std::vector<std::string> keys_of(const SafetensorsFile& outputs) {
  return parse_json(outputs.metadata().at("keys"), outputs.origin()).as_strings();
}

// The gap between neighbouring values of a 16-bit type near `value`. Two fp32 sums that all but
// agree may round to either side of it.
double rounding_step(ScalarType type, float value) {
  if (type == ScalarType::kFloat32) return 0;
  const int exponent = std::ilogb(std::max(std::abs(value), 0x1p-14F));
  return std::ldexp(1.0, exponent - (type == ScalarType::kFloat16 ? 10 : 7));
}

struct Fixture {
  explicit Fixture(const std::string& name)
      : folder(fixtures() / name),
        model(read_config(folder / "config.json").model),
        batch(read_batch(file("batch"))) {
    const SafetensorsFile weights(file("unsplit"));
    const Reference reference(model, weights, batch);
    for (const ModelOutput& output : reference.outputs()) {
      bounds[output.full_name] = reference.compute(output);
    }
  }

  fs::path file(const std::string& stem) const { return folder / (stem + ".safetensors"); }

  // Whether every value of the output `name` is within its error bound of TorchRec's.
  testing::AssertionResult agree(const std::string& name, const TensorView& ours,
                                 const TensorView& theirs) const {
    if (describe_tensor(ours) != describe_tensor(theirs)) {
      return testing::AssertionFailure() << name << " is " << describe_tensor(ours)
                                         << "; TorchRec's is " << describe_tensor(theirs);
    }
    for (int64_t i = 0; i < ours.size(); ++i) {
      const int64_t row = i / ours.columns();
      const int64_t column = i % ours.columns();
      const float got = float_at(ours, row, column);
      const float want = float_at(theirs, row, column);
      const double bound = bounds.at(name).values.at(i).bound + rounding_step(ours.type, want);
      if (std::abs(got - want) <= bound) continue;
      return testing::AssertionFailure() << name << "[" << row << ", " << column << "] is " << got
                                         << "; TorchRec has " << want << ", within " << bound;
    }
    return testing::AssertionSuccess();
  }

  fs::path folder;
  Model model;
  Batch batch;
  std::map<std::string, ReferenceOutput> bounds;  // By output. Its values are not the oracle here.
};

std::vector<int64_t> to_vector(const TensorView& indices) {
  std::vector<int64_t> values(indices.rows());
  for (int64_t i = 0; i < indices.rows(); ++i) values[i] = index_at(indices, i);
  return values;
}

void expect_outputs(const Fixture& fixture, const ShardedModel& model,
                    const SafetensorsFile& expected) {
  const std::vector<std::string> float_model_order = keys_of(expected);
  const ScalarType dtype = expected.spec(float_model_order.at(0)).type();
  const Outputs outputs = model.select({.dtype = dtype}).forward(fixture.batch);

  std::vector<std::string> order;
  for (const NamedOutput& output : outputs.named()) {
    const std::string& name = order.emplace_back(output.full_name);
    EXPECT_TRUE(fixture.agree(name, output.values, expected.read_tensor(name).view));
    ASSERT_EQ(output.lengths.has_value(), expected.find(name + ".lengths").has_value()) << name;
    if (!output.lengths) continue;
    EXPECT_EQ(to_vector(*output.lengths), to_vector(expected.read_tensor(name + ".lengths").view));
  }
  EXPECT_EQ(order, float_model_order);
}

// By name: the type, the shape and the bytes. TorchRec's kernel bookkeeping is left out.
using Tensors = std::map<std::string, std::pair<std::string, std::vector<uint8_t>>>;

Tensors tensors_of(const fs::path& path) {
  const SafetensorsFile file(path);
  Tensors tensors;
  for (const TensorSpec& spec : file.tensors()) {
    if (spec.name.find(".tbes.") != std::string::npos) continue;
    std::vector<uint8_t> bytes(spec.size_bytes);
    file.read_bytes(spec.name, 0, std::as_writable_bytes(std::span(bytes)));
    tensors[spec.name] = {spec.describe(), std::move(bytes)};
  }
  return tensors;
}

// TorchRec cannot run a quantized module whose position weights are in a dict, so we write them
// under the names of a collection: "<feature>.position_weight" is "position_weights.<feature>".
std::string name_we_write(std::string name) {
  if (!name.ends_with(".position_weight")) return name;
  name.erase(name.rfind('.'));
  return name.insert(name.rfind('.'), ".position_weights");
}

void expect_same_tensors(Tensors ours, const Tensors& theirs) {
  for (const auto& [name, tensor] : theirs) {
    const auto found = ours.extract(name_we_write(name));
    ASSERT_FALSE(found.empty()) << name << " is missing";
    const auto& [description, bytes] = found.mapped();
    ASSERT_EQ(description, tensor.first) << name;
    const auto same_bytes = std::ranges::mismatch(bytes, tensor.second).in1 - bytes.begin();
    EXPECT_EQ(same_bytes, std::ssize(bytes)) << name << ", " << description << ", differs there";
  }
  for (const auto& [name, tensor] : ours) ADD_FAILURE() << "TorchRec has no " << name;
}

class TorchRecFixture : public testing::TestWithParam<std::string> {};

TEST_P(TorchRecFixture, OutputsMatchFromEveryCheckpointUnderEveryPlan) {
  const Fixture fixture(GetParam());
  std::map<std::string, ShardOptions> plans = {{"automatic", {.topology = {.world_size = 3}}}};
  for (const std::string& name : names_in(fixture.folder / "plans")) {
    plans[name].sharding_plan = read_plan(fixture.folder / "plans" / name);
  }
  const std::vector<std::string> output_files = names_in(fixture.folder, "output_");
  ASSERT_FALSE(output_files.empty());

  for (const char* form : {"float", "unsplit", "split"}) {
    for (const auto& [plan, options] : plans) {
      const ShardedModel model =
          shard_quant_model(fixture.model, fixture.file(form), options).model;
      for (const std::string& name : output_files) {
        SCOPED_TRACE(testing::Message() << form << " checkpoint, plan " << plan << ", " << name);
        expect_outputs(fixture, model, SafetensorsFile(fixture.folder / name));
      }
    }
  }
}

TEST_P(TorchRecFixture, QuantizerWritesTheSameTensorsFromEveryCheckpoint) {
  const Fixture fixture(GetParam());
  const fs::path written = fs::path(testing::TempDir()) / (GetParam() + ".safetensors");
  for (const char* from : {"float", "unsplit", "split"}) {
    for (const std::string to : {"unsplit", "split"}) {
      SCOPED_TRACE(testing::Message() << from << " to " << to);
      quantize_checkpoint(fixture.model, SafetensorsFile(fixture.file(from)), written,
                          {.split = to == "split"});
      expect_same_tensors(tensors_of(written), tensors_of(fixture.file(to)));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(All, TorchRecFixture, testing::ValuesIn(names_in(fixtures())),
                         [](const auto& test) { return test.param; });

TEST(TorchRec, GroupsMatchKeyedTensorRegroup) {
  const Fixture fixture("collections");
  const SafetensorsFile expected(fixture.file("regrouped"));
  OutputSpec spec;
  for (const std::string& name : expected.names()) {
    OutputGroup& group = spec.groups.emplace_back(OutputGroup{.name = name});
    std::istringstream members(name);
    for (std::string member; std::getline(members, member, ',');) group.outputs.push_back(member);
  }
  ASSERT_EQ(spec.groups.size(), 3U);

  for (const std::string& plan : names_in(fixture.folder / "plans")) {
    SCOPED_TRACE(plan);
    const ShardOptions options = {.sharding_plan = read_plan(fixture.folder / "plans" / plan)};
    const Outputs outputs = shard_quant_model(fixture.model, fixture.file("split"), options)
                                .model.select(spec)
                                .forward(fixture.batch);
    ASSERT_EQ(outputs.matrices.size(), spec.groups.size());
    for (size_t g = 0; g < spec.groups.size(); ++g) {
      const MutableTensorView ours = outputs.matrices[g].values.view;
      const Tensor theirs = expected.read_tensor(spec.groups[g].name);
      ASSERT_EQ(ours.sizes, theirs.view.sizes);
      int64_t column = 0;
      for (const std::string& name : spec.groups[g].outputs) {
        const int64_t dim = fixture.bounds.at(name).dim;
        EXPECT_TRUE(fixture.agree(name, ours.slice_columns(column, dim),
                                  theirs.view.slice_columns(column, dim)));
        column += dim;
      }
    }
  }
}

TEST(TorchRec, ColumnCutsOnAPaddedWidthAreRefusedWithTheCause) {
  const Fixture fixture("pooled");
  for (const char* name :
       {"unsplit_builder_column_wise.json", "unsplit_planner_column_wise.json"}) {
    const ShardOptions options = {.sharding_plan =
                                      read_plan(fixture.folder / "refused_plans" / name)};
    const std::string message =
        refusal([&] { shard_quant_model(fixture.model, fixture.file("unsplit"), options); });
    EXPECT_NE(message.find("table 'movie'"), std::string::npos) << message;
    EXPECT_NE(message.find("cut on a width of 80"), std::string::npos) << message;
  }
}

}  // namespace
}  // namespace shardwright
