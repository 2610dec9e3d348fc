// The commands on files of every form, with awkward names, and on disks that fail.

#include <filesystem>

#include <fmt/format.h>
#include <gtest/gtest.h>

#include "shardwright/formats/config_json.h"
#include "shardwright/formats/json_writer.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/tests/support/checkpoint_edits.h"
#include "shardwright/tests/support/command_line.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

namespace fs = std::filesystem;
using Arguments = std::vector<std::string>;

// Each tensor's type, shape and bytes, and the order of outputs.
std::map<std::string, std::string> tensors_of(const fs::path& path) {
  const SafetensorsFile file(path);
  std::map<std::string, std::string> tensors;
  if (file.metadata().contains("keys")) tensors["keys"] = file.metadata().at("keys");
  for (const TensorSpec& tensor : file.tensors()) {
    std::string bytes(tensor.size_bytes, '\0');
    file.read_bytes(tensor.name, 0, std::as_writable_bytes(std::span(bytes)));
    tensors[tensor.name] = tensor.describe() + bytes;
  }
  return tensors;
}

class Files : public testing::Test {
 protected:
  void SetUp() override {
    for (const auto& file : fs::directory_iterator(version_1_file(""))) {
      folder.write(file.path().filename().native(), contents_of(file));
    }
  }

  std::string path(const std::string& name) const { return folder / name; }

  static CommandResult succeed(const Arguments& arguments) {
    CommandResult result = run_shardwright(arguments);
    EXPECT_EQ(result.exit_code, 0) << arguments[0] << ": " << result.err;
    return result;
  }

  // Every command that writes a file, up to that file's name.
  std::vector<Arguments> writers(const std::string& checkpoint) const {
    return {{"plan", checkpoint, "-o"},
            {"explain", checkpoint, "--html"},
            {"quantize", checkpoint, "-o"},
            {"quantize", config, "--weights", checkpoint, "-o"},
            {"run", checkpoint, "--input", batch, "-o"},
            {"run", config, "--weights", checkpoint, "--input", batch, "-o"}};
  }

  const ScratchFolder folder;
  const std::string config = path("served_config.json");
  const std::string quantized = path("quantized.safetensors");
  const std::string out = path("out");
  const std::string batch = folder.write(
      "bags", R"({"history": [[0, 7], [3]], "user": [[0, 1], [3]], "query": [[], [3, 1]]})");
};

TEST_F(Files, EveryCheckpointOfVersion1GivesItsOutputsAndQuantizesAlike) {
  for (const char* weights :
       {"float.safetensors", "quantized.safetensors", "split.safetensors.index.json"}) {
    SCOPED_TRACE(weights);
    succeed({"run", config, "--weights", path(weights), "--plan", path("served_plan.json"),
             "--input", batch, "-o", out});
    EXPECT_EQ(tensors_of(out), tensors_of(path("outputs.safetensors")));
    succeed({"quantize", config, "--weights", path(weights), "-o", out});
    EXPECT_EQ(tensors_of(out), tensors_of(quantized));
    EXPECT_EQ(SafetensorsFile(out).content_digest(), SafetensorsFile(quantized).content_digest());
  }
}

TEST_F(Files, AnIndexServesAsConfigAndWeightsAndItsDamageIsNamed) {
  const std::string index = split_into_files(quantized, 2);
  succeed({"check", index, "--plan", path("served_plan.json")});
  succeed({"verify", index, "--topology", path("topology.json"), "--device", "cpu"});
  succeed({"run", index, "--input", batch, "-o", out});
  EXPECT_EQ(tensors_of(out), tensors_of(path("outputs.safetensors")));

  flip_bit_of_tensor(quantized, "ec.embeddings.query.weight", 0);
  const CommandResult damaged = run_shardwright({"verify", quantized});
  EXPECT_EQ(damaged.exit_code, 2);
  EXPECT_MENTIONS(damaged.err, "table 'query' in 'ec': '" + quantized + "' is damaged");
}

TEST_F(Files, NoCommandReplacesAnyPartOfItsCheckpoint) {
  const std::string index = split_into_files(quantized, 2);
  fs::create_hard_link(quantized + "-0", path("link"));
  for (const std::string& part : {index, quantized + "-1", path("link")}) {
    const std::string before = contents_of(part);
    for (Arguments command : writers(index)) {
      command.push_back(part);
      const CommandResult result = run_shardwright(command);
      EXPECT_EQ(result.exit_code, 2) << command[0];
      EXPECT_MENTIONS(result.err, "is also the input");
      ASSERT_TRUE(contents_of(part) == before) << command[0];
    }
  }
}

// A limit on file size stands in for the full disk.
TEST_F(Files, AFullDiskIsReportedAndTheEarlierFileKept) {
  folder.write("out", "earlier");
  const int64_t entries = folder.entries();
  for (Arguments command : writers(quantized)) {
    command.push_back(out);
    const CommandResult result = run_shardwright(command, {.file_bytes = 300});
    EXPECT_EQ(result.exit_code, 1) << command[0];
    EXPECT_MENTIONS(result.err, "error: cannot write '");
    EXPECT_EQ(contents_of(out), "earlier");
    EXPECT_EQ(folder.entries(), entries);
  }
}

TEST_F(Files, NamesOfAnyKindReachEveryFile) {
  const std::vector<std::string> names = {
      "with space", "a.b.weight", "a/b",   "../up", "ユーザー",     "מוצר", "😀",
      "q\"uo\\te",  "<b>&",       "{0}%s", "x[0]*", "__metadata__", "about"};
  const std::string module = "модель.sparse arch";
  Model model{{{module}}};
  std::vector<TensorSpec> tensors;
  JsonWriter bags;
  bags.begin_object();
  for (const std::string& name : names) {
    model.modules[0].tables.push_back({name, 1, 2});
    tensors.push_back(TensorSpec::of(fmt::format("{}.embedding_bags.{}.weight", module, name),
                                     ScalarType::kFloat32, {1, 2}));
    bags.field(name, std::vector<std::vector<int>>{{0}});
  }
  const auto row_of = [](size_t table) { return std::vector<float>(2, static_cast<float>(table)); };
  SafetensorsWriter writer(path("浮動 小数"), tensors);
  for (size_t t = 0; t < names.size(); ++t) writer.append(tensors[t].name, view_of(row_of(t)));
  writer.commit();
  folder.write("named", format_config(model));
  folder.write("bags", bags.end().finish());

  succeed({"quantize", path("named"), "--weights", path("浮動 小数"), "-o", path("量子 化")});
  const std::string index = split_into_files(path("量子 化"), 2);
  succeed({"plan", index, "--world-size", "3", "-o", path("plan")});
  succeed({"explain", path("named"), "--plan", path("plan"), "--html", path("page")});
  succeed({"run", index, "--plan", path("plan"), "--input", batch, "-o", out});
  for (size_t t = 0; t < names.size(); ++t) {
    const Tensor output = SafetensorsFile(out).read_tensor(module + "/" + names[t]);
    EXPECT_EQ(std::vector(output.view.as<float>(), output.view.as<float>() + 2), row_of(t));
  }
  for (const char* text : {"ユーザー", "a.b.weight", "&#60;b&#62;&#38;"}) {
    EXPECT_MENTIONS(contents_of(path("page")), text);
  }
}

}  // namespace
}  // namespace shardwright
