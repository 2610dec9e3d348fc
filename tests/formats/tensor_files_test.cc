#include <chrono>
#include <numeric>
#include <string>
#include <vector>

#include "shardwright/core/limits.h"
#include "shardwright/formats/batch_file.h"
#include "shardwright/formats/outputs_file.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

namespace fs = std::filesystem;
using Ids = std::vector<int64_t>;

std::string with_length(uint64_t length, const std::string& rest) {
  std::string bytes;
  for (int i = 0; i < 8; ++i) bytes += static_cast<char>(length >> (8 * i));
  return bytes + rest;
}

std::string file_of(const std::string& header, const std::string& data) {
  return with_length(header.size(), header + data);
}

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return '"' + name + R"(": {"dtype": ")" + dtype + R"(", "shape": [)" + shape +
         R"(], "data_offsets": [)" + offsets + "]}";
}

// Listed out of order, with an empty tensor, a scalar, and types that can only be copied.
std::string sample_file() {
  return file_of("{" + entry("w", "U8", "3, 2", "2, 8") + R"(, "__metadata__": {"about": "x"}, )" +
                     entry("none", "F32", "0, 4", "2, 2") + ", " +
                     entry("step", "I16", "", "0, 2") + ", " +
                     entry("new", "F4", "1, 2, 3", "8, 11") + "}",
                 "STabcdefxyz");
}

std::string bytes_of(const SafetensorsFile& file, const std::string& name) {
  std::string bytes(file.spec(name).size_bytes, '?');
  file.read_bytes(name, 0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::span<const std::byte> as_bytes(std::string_view text) {
  return std::as_bytes(std::span(text));
}

Ids ids_of(const TensorView& view) {
  Ids ids;
  for (int64_t i = 0; i < view.size(); ++i) {
    ids.push_back(index_at(view, i / view.columns(), i % view.columns()));
  }
  return ids;
}

std::vector<float> floats_of(const TensorView& view) {
  return {view.as<float>(), view.as<float>() + view.size()};
}

TEST(Safetensors, ReadsRowsAndRawBytes) {
  const ScratchFolder folder;
  const SafetensorsFile file(folder.write("a", sample_file()));
  EXPECT_EQ(file.names(), (std::vector<std::string>{"step", "none", "w", "new"}));
  EXPECT_EQ(file.metadata(), (Metadata{{"about", "x"}}));
  EXPECT_EQ(file.find("w")->type, ScalarType::kUInt8);
  EXPECT_EQ(file.find("w")->shape, (Ids{3, 2}));
  EXPECT_EQ(file.find("step")->type, ScalarType::kOther);
  EXPECT_FALSE(file.find("absent"));
  EXPECT_EQ(bytes_of(file, "new"), "xyz");

  std::string rows(4, '?');
  file.read_rows("w", 1, 2, reinterpret_cast<std::byte*>(rows.data()));
  EXPECT_EQ(rows, "cdef");
  EXPECT_THROW(file.read_rows("w", 2, 2, reinterpret_cast<std::byte*>(rows.data())), Error);
}

TEST(Safetensors, RefusesBrokenFilesWithTheCause) {
  const std::string a = entry("a", "U8", "2", "0, 2");
  const std::pair<std::string, const char*> cases[] = {
      {sample_file() + "!", "is too long"},
      {std::string("PK\x03\x04") + "and the rest of a zip", "torch.save"},
      {"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"},
      {R"({"tables": []})", "looks like JSON"},
      {with_length(kMaxSafetensorsHeaderBytes + 1, "{}"), "the limit is 100000000"},
      {with_length(UINT64_MAX, "{}"), "not a safetensors file"},
      {file_of("{" + a, "ab"), "header: line 1"},
      {file_of("{" + a + "," + a + "}", "ab"), "'a' is repeated"},
      {file_of("{" + a + "," + entry("b", "U8", "2", "1, 3") + "}", "abc"), "'b' starts at byte 1"},
      {file_of("{" + a + "," + entry("b", "U8", "1", "3, 4") + "}", "abcd"),
       "'b' starts at byte 3"},
      {file_of("{" + entry("a", "F32", "2", "0, 2") + "}", "ab"), "fp32 [2] takes 8 bytes"},
      {file_of("{" + entry("a", "U8", "4294967296, 4294967296", "0, 0") + "}", ""), "spans 0"},
      {file_of("{" + entry("a", "U8", "-1", "0, 0") + "}", ""), "a.shape[0]"},
      {file_of("{" + entry("a", "U8", "0", "2, 0") + "}", ""), "must be [begin, end]"},
  };
  const ScratchFolder folder;
  for (const auto& [bytes, message] : cases) {
    EXPECT_MENTIONS(refusal([&] { SafetensorsFile(folder.write("a", bytes)).names(); }), message);
  }
}

TEST(Safetensors, RefusesEveryTruncation) {
  const ScratchFolder folder;
  const fs::path path = folder.write("a", sample_file());
  for (size_t size = sample_file().size(); size-- > 0;) {
    fs::resize_file(path, size);
    EXPECT_MENTIONS(refusal([&] { SafetensorsFile(path).names(); }), "is truncated") << size;
  }
}

TEST(Safetensors, NeverMixesTwoVersionsOfAFile) {
  const ScratchFolder folder;
  const SafetensorsFile renamed_over(folder.write("a", sample_file()));
  fs::rename(folder.write("other", "other"), folder / "a");
  EXPECT_EQ(bytes_of(renamed_over, "w"), "abcdef");

  const SafetensorsFile shrunk(folder.write("b", sample_file()));
  fs::resize_file(folder / "b", sample_file().size() - 1);
  EXPECT_MENTIONS(refusal([&] { bytes_of(shrunk, "new"); }), "was truncated while being read");

  fs::last_write_time(folder.write("c", sample_file()),
                      fs::file_time_type::clock::now() - std::chrono::hours(1));
  const SafetensorsFile overwritten(folder / "c");
  folder.write("c", sample_file());
  EXPECT_MENTIONS(refusal([&] { bytes_of(overwritten, "w"); }), "was changed while being read");
}

TEST(Safetensors, AnIndexJoinsSeveralFiles) {
  const ScratchFolder folder;
  folder.write("1", sample_file());
  folder.write("2", file_of("{" + entry("b", "U8", "2", "0, 2") + "}", "12"));
  folder.write("3", sample_file());
  const auto index = [&](const std::string& map) {
    return folder.write("m.safetensors.index.json",
                        R"({"metadata": {}, "weight_map": )" + map + "}");
  };
  const SafetensorsFile file(index(R"({"w": "1", "b": "2", "new": "./1"})"));
  EXPECT_EQ(bytes_of(file, "b") + bytes_of(file, "w") + bytes_of(file, "new"), "12abcdefxyz");
  EXPECT_EQ(file.paths(),
            (std::vector{folder / "1", folder / "2", folder / "m.safetensors.index.json"}));

  const auto error = [&](const char* map) {
    return refusal([&] { SafetensorsFile(index(map)).names(); });
  };
  EXPECT_MENTIONS(error(R"({"w": "2"})"), "weight_map.w: '2' has no such tensor");
  EXPECT_MENTIONS(error(R"({"w": "4"})"), "No such file");
  EXPECT_MENTIONS(error(R"({"w": "1", "new": "3"})"), "is in both");
  EXPECT_MENTIONS(error(R"({"w": "x/../../1"})"), "a file in the index's folder");
}

TEST(SafetensorsWriter, FillsTensorsInAnyOrderAndAlignsThem) {
  const ScratchFolder folder;
  const SafetensorsFile source(folder.write("source", sample_file()));
  SafetensorsWriter writer(folder / "out",
                           {TensorSpec::of("a", ScalarType::kUInt8, {3}), source.spec("new"),
                            TensorSpec::of("b", ScalarType::kFloat16, {2, 1})},
                           {{"k", "v"}});
  writer.append("a", as_bytes("1"));
  writer.write_at("b", 2, as_bytes("CD"));
  writer.copy_from(source, "new");
  writer.append("a", as_bytes("23"));
  EXPECT_THROW(writer.append("a", as_bytes("4")), Error);
  EXPECT_THROW(writer.commit(), Error);
  EXPECT_FALSE(fs::exists(folder / "out"));
  writer.write_at("b", 0, as_bytes("AB"));
  writer.commit();

  std::string header = R"({"__metadata__": {"k": "v"}, )" + entry("b", "F16", "2, 1", "0, 4") +
                       ", " + entry("a", "U8", "3", "4, 7") + ", " +
                       entry("new", "F4", "1, 2, 3", "7, 10") + "}";
  while (header.size() % 8 != 0) header += ' ';
  EXPECT_EQ(contents_of(folder / "out"), file_of(header, "ABCD123xyz"));
}

TEST(SafetensorsWriter, StridedTensorsAndCopiesSpanSeveralChunks) {
  constexpr int64_t kRows = 1100;
  constexpr int64_t kColumns = 1000;
  std::vector<int32_t> numbers(kRows * (kColumns + 1));
  std::iota(numbers.begin(), numbers.end(), 0);
  const TensorView slice =
      TensorView::matrix(view_of(numbers).data, ScalarType::kInt32, kRows, kColumns + 1)
          .slice_columns(1, kColumns);
  const ScratchFolder folder;
  SafetensorsWriter first(folder / "a", {TensorSpec::of("t", slice)});
  first.append("t", slice);
  first.commit();
  const SafetensorsFile source(folder / "a");
  SafetensorsWriter second(folder / "b", source.tensors());
  second.copy_from(source, "t");
  second.commit();

  std::erase_if(numbers, [](int32_t number) { return number % (kColumns + 1) == 0; });
  const Tensor read = SafetensorsFile(folder / "b").read_tensor("t");
  EXPECT_TRUE(std::ranges::equal(numbers, std::span(read.view.as<int32_t>(), read.view.size())));
}

TEST(OutputsFile, HoldsValuesLengthsAndOrder) {
  const std::vector<float> numbers = {1, 2, 3, 4, 5, 6};
  const Ids lengths = {0, 3};
  const std::byte* data = view_of(numbers).data;
  const NamedOutput outputs[] = {
      {"ebc/z@t", TensorView::matrix(data, ScalarType::kFloat32, 2, 3).slice_columns(1, 2)},
      {"ec/a", TensorView::matrix(data, ScalarType::kFloat32, 3, 1), view_of(lengths)},
      {"ec/none", TensorView::matrix(nullptr, ScalarType::kBFloat16, 0, 8)}};
  const ScratchFolder folder;
  write_outputs(folder / "out", outputs);

  const SafetensorsFile file(folder / "out");
  EXPECT_EQ(file.metadata().at("keys"), R"(["ebc/z@t", "ec/a", "ec/none"])");
  EXPECT_EQ(file.tensors().size(), 4);
  EXPECT_EQ(file.spec("ebc/z@t").describe(), "fp32 [2, 2]");
  EXPECT_EQ(floats_of(file.read_tensor("ebc/z@t").view), (std::vector<float>{2, 3, 5, 6}));
  EXPECT_EQ(floats_of(file.read_tensor("ec/a").view), (std::vector<float>{1, 2, 3}));
  EXPECT_EQ(ids_of(file.read_tensor("ec/a.lengths").view), lengths);
  EXPECT_EQ(file.spec("ec/none").describe(), "bf16 [0, 8]");
}

TEST(BatchFile, BothFormsOfVersion1AndOurCopyAgree) {
  const ScratchFolder folder;
  write_batch(folder / "copy", read_batch(version_1_file("batch.json")));
  for (const fs::path& path :
       {version_1_file("batch.json"), version_1_file("batch.safetensors"), folder / "copy"}) {
    SCOPED_TRACE(path);
    const Batch batch = read_batch(path);
    EXPECT_EQ(batch.keys, (std::vector<std::string>{"movie", "history"}));
    EXPECT_EQ(ids_of(batch.values), (Ids{3, 4'294'967'301, 1, -1, 7}));
    EXPECT_EQ(ids_of(batch.lengths.value()), (Ids{1, 1, 0, 2, 1}));
    EXPECT_FALSE(batch.offsets);
    EXPECT_EQ(floats_of(batch.weights.value()), (std::vector<float>{1, 1, 0.5, 2, -3}));
    EXPECT_EQ(batch.stride_per_key, (Ids{3, 2}));
    EXPECT_EQ(describe_tensor(batch.inverse_indices.value()), "int64 [2, 3]");
    EXPECT_EQ(ids_of(*batch.inverse_indices), (Ids{0, 1, 2, 0, 0, 1}));
  }
}

TEST(BatchFile, PlainJsonHasNoExtrasAndAnyKeyIsAName) {
  const Batch batch =
      parse_batch(parse_json(R"({"about": [[1, 5], []], "version": [[3], [4]]})", "b"));
  EXPECT_EQ(batch.keys, (std::vector<std::string>{"about", "version"}));
  EXPECT_EQ(ids_of(batch.values), (Ids{1, 5, 3, 4}));
  EXPECT_EQ(ids_of(batch.lengths.value()), (Ids{2, 0, 1, 1}));
  EXPECT_FALSE(batch.weights || batch.inverse_indices || !batch.stride_per_key.empty());
}

TEST(BatchFile, KeepsOffsetsAndAnEmptyBatch) {
  const ScratchFolder folder;
  Batch batch{.keys = {"a"}};
  batch.offsets = batch.own(std::vector<int32_t>{0});
  write_batch(folder / "b", batch);
  const Batch read = read_batch(folder / "b");
  EXPECT_EQ(describe_tensor(read.values), "int64 [0]");
  EXPECT_EQ(describe_tensor(read.offsets.value()), "int32 [1]");
  EXPECT_FALSE(read.lengths);
}

TEST(BatchFile, JsonErrorsNameTheKey) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"a": [[1], []], "b": [[2]]})", "b: it has 1 sample, but 'a' has 2"},
      {R"({"a": [3, 4]})", "a[0]: expected one sample's ids as a list"},
      {R"({"a": [[1, 2.5]]})", "a[0][1]: expected a whole number"},
      {R"({"a": {"values": [[1]], "weight": [[1]]}})", "nearest valid key is 'weights'"},
      {R"({"a": {"values": [[1]], "weights": []}})", "a.weights: it has 0 bags, but values has 1"},
      {R"({"a": {"values": [[1], []], "weights": [[], [1]]}})", "a.weights[0]: it has 0 weights"},
      {R"({"a": {"values": [[1]], "weights": [[1e39]]}})", "fits in fp32"},
      {R"({"version": 2})", "needs a newer Shardwright"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_MENTIONS(refusal([&] { parse_batch(parse_json(text, "b.json")); }), message);
  }
}

TEST(BatchFile, TensorsAreCheckedByNameTypeAndRank) {
  const ScratchFolder folder;
  const auto error = [&](const std::vector<TensorSpec>& tensors,
                         const Metadata& metadata = {{"keys", "[]"}}) {
    SafetensorsWriter(folder / "b", tensors, metadata).commit();
    return refusal([&] { read_batch(folder / "b"); });
  };
  const TensorSpec values{"values", "I64", {0}};
  const TensorSpec lengths{"lengths", "I32", {0}};
  EXPECT_MENTIONS(error({lengths}), "has no tensor 'values'");
  EXPECT_MENTIONS(error({values}), "neither lengths nor offsets");
  EXPECT_MENTIONS(error({values, lengths, {"offsets", "I32", {0}}}), "both lengths and offsets");
  EXPECT_MENTIONS(error({{"values", "I16", {0}}, lengths}),
                  "values is I16 [0], but must be an int32");
  EXPECT_MENTIONS(error({values, {"lengths", "I32", {0, 2}}}), "lengths is int32 [0, 2]");
  EXPECT_MENTIONS(error({values, lengths, {"weights", "F64", {0}}}), "must be an fp32 vector");
  EXPECT_MENTIONS(error({values, lengths, {"inverse_indices", "I64", {0}}}), "[keys, batch]");
  EXPECT_MENTIONS(error({values, lengths, {"weight", "F32", {0}}}), "did you mean 'weights'?");
  EXPECT_MENTIONS(error({values, lengths}, {}), "no metadata 'keys'");
  EXPECT_MENTIONS(error({values, lengths}, {{"keys", "a,b"}}), "metadata 'keys': line 1");
}

}  // namespace
}  // namespace shardwright
