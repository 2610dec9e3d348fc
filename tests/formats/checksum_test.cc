#include <algorithm>
#include <string>
#include <vector>

#include "shardwright/core/limits.h"
#include "shardwright/core/random.h"
#include "shardwright/formats/checksum_builder.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/tests/support/checkpoint_edits.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

namespace fs = std::filesystem;

// Three blocks of at most 4,096 rows; rows that are wider than a block; and small things.
const std::vector<TensorSpec> kTensors = {{"tall", "U8", {10'000, 80}, 800'000},
                                          {"wide", "U8", {2, 600'000}, 1'200'000},
                                          {"small", "U8", {100}, 100},
                                          {"none", "U8", {0, 4}, 0}};

// Every tensor holds the start of these.
std::span<const std::byte> pattern(int64_t offset, int64_t size) {
  static const std::vector<std::byte> bytes = [] {
    std::vector<std::byte> all(1'200'000);
    for (size_t i = 0; i < all.size(); ++i) all[i] = static_cast<std::byte>(i % 251);
    return all;
  }();
  return std::span(bytes).subspan(offset, size);
}

// Backwards, in pieces of random sizes.
fs::path write_sample(const fs::path& path, int seed = 0,
                      const std::vector<TensorSpec>& tensors = kTensors) {
  SafetensorsWriter writer(path, tensors, {{"shardwright.config", "abc"}, {"format", "pt"}},
                           SafetensorsWriter::Checksums::kStored);
  Random random(seed);
  for (const TensorSpec& tensor : tensors) {
    for (int64_t end = tensor.size_bytes; end > 0;) {
      const int64_t size = std::min(end, random.between(1, int64_t{1} << random.between(0, 21)));
      end -= size;
      writer.write_at(tensor.name, end, pattern(end, size));
    }
  }
  writer.commit();
  return path;
}

// Empty if the bytes are right.
std::string fault_of(const SafetensorsFile& file, const std::string& name, int64_t offset,
                     int64_t size) {
  std::vector<std::byte> bytes(size);
  std::string message = refusal([&] { file.read_bytes(name, offset, bytes); });
  if (message != "<not refused>") return message;
  return std::ranges::equal(bytes, pattern(offset, size)) ? "" : "wrong bytes";
}

// The digits are from the xxhsum command.
TEST(Checksums, AreXxh3OfEachBlockHoweverTheFileIsWritten) {
  const ScratchFolder folder;
  for (int seed = 0; seed < 10; ++seed) {
    const InputFile file(write_sample(folder / "a", seed));
    EXPECT_EQ(
        read_safetensors_header(file).metadata.at(kChecksumsMetadataKey),
        R"({"version": 1, "block_bytes": 524288, "metadata": {"shardwright.config": "892f3950"}, )"
        R"("tensors": {"tall": "16f35db6640bf6d98f4f50a2", "wide": "8c2feffd2b09b5d8f73660d3", )"
        R"("small": "1a64bd1c", "none": ""}})");
  }
}

TEST(Checksums, ARangeIsRefusedExactlyIfItTouchesTheDamagedBlock) {
  constexpr int64_t kBlock = 4096 * 80;
  const ScratchFolder folder;
  flip_bit_of_tensor(write_sample(folder / "a"), "tall", 500'000);
  Random random(1);
  for (int opening = 0; opening < 10; ++opening) {
    const SafetensorsFile file(folder / "a");
    for (int read = 0; read < 10; ++read) {
      const int64_t begin = random.between(0, 2) * kBlock + random.between(0, 1) * 999;
      const int64_t size = std::min(
          800'000 - begin, std::array{int64_t{1}, kBlock, 2 * kBlock}[random.between(0, 2)]);
      if (begin < 2 * kBlock && begin + size > kBlock) {
        EXPECT_MENTIONS(fault_of(file, "tall", begin, size),
                        "is damaged: tensor 'tall' fails its checksum in rows 4096 to 8191");
      } else {
        EXPECT_EQ(fault_of(file, "tall", begin, size), "");
      }
    }
    EXPECT_EQ(fault_of(file, "wide", opening, 1'100'000), "");
  }
}

TEST(Checksums, NoFlippedBitAnywhereInAFileChangesWhatIsRead) {
  const ScratchFolder folder;
  const fs::path path = write_sample(folder / "a", 0, {kTensors[2]});
  const auto size = static_cast<int64_t>(fs::file_size(path));
  int64_t refused = 0;
  for (int64_t bit = 0; bit < size * 8; ++bit) {
    flip_bit(path, bit / 8, static_cast<int>(bit % 8));
    const std::string message = refusal([&] {
      const SafetensorsFile file(path);
      const Tensor read = file.read_tensor("small");
      EXPECT_TRUE(std::ranges::equal(std::span(read.view.data, 100), pattern(0, 100))) << bit;
      const auto config = file.metadata().find("shardwright.config");
      EXPECT_TRUE(config == file.metadata().end() || config->second == "abc") << bit;
    });
    EXPECT_NE(message, "<another kind of error>");
    refused += message == "<not refused>" ? 0 : 1;
    flip_bit(path, bit / 8, static_cast<int>(bit % 8));
  }
  EXPECT_GT(refused, size * 8 * 3 / 4);
}

TEST(Checksums, FitInTheHeaderOfTerabyteTables) {
  constexpr int64_t kTebibyte = int64_t{1} << 40;
  for (const auto& [bytes, block_bytes] :
       {std::pair{kTebibyte, kLeastBlockBytes}, {100 * kTebibyte, 128 * kLeastBlockBytes}}) {
    const std::vector<TensorSpec> tensors = {
        TensorSpec::of("t", ScalarType::kUInt8, {bytes / 144, 144})};
    const ChecksumBuilder builder(tensors);
    EXPECT_EQ(builder.block_bytes(), block_bytes);
    EXPECT_LT(builder.format({}).size(), kMaxSafetensorsHeaderBytes / 2);
  }
  EXPECT_MENTIONS(
      refusal([] { ChecksumBuilder({TensorSpec::of("t", ScalarType::kUInt8, {kMaxTableBytes})}); }),
      "would take 1.00 EiB; the limit is");
}

TEST(Checksums, SurviveSplittingAndTellVersionsApart) {
  const ScratchFolder folder;
  const std::string digest = SafetensorsFile(write_sample(folder / "a")).content_digest();
  const fs::path index = split_into_files(folder / "a", 2);
  EXPECT_NE(digest, "");
  EXPECT_EQ(SafetensorsFile(index).content_digest(), digest);
  flip_bit_of_tensor(folder / "a-1", "wide", 1'199'999);
  EXPECT_MENTIONS(fault_of(SafetensorsFile(index), "wide", 0, 1'200'000), "a-1' is damaged");

  std::vector<TensorSpec> others = kTensors;
  others[2] = {"small", "U8", {99}, 99};
  EXPECT_NE(SafetensorsFile(write_sample(folder / "b", 0, others)).content_digest(), digest);
  split_into_files(folder / "b", 2);
  fs::rename(folder / "b-1", folder / "a-1");
  EXPECT_MENTIONS(refusal([&] { SafetensorsFile(index).names(); }),
                  "are parts of different checkpoints, whose tensor 'small' differs");
}

TEST(Checksums, ATensorThatAnotherToolResizedIsRefusedAndOneThatItAddedIsRead) {
  const ScratchFolder folder;
  SafetensorsWriter writer(folder / "b", {{"tall", "U8", {1, 80}, 80}, {"added", "U8", {9}, 9}},
                           read_safetensors_header(InputFile(write_sample(folder / "a"))).metadata);
  writer.append("tall", pattern(0, 80));
  writer.append("added", pattern(0, 9));
  writer.commit();
  const SafetensorsFile file(folder / "b");
  EXPECT_MENTIONS(fault_of(file, "tall", 0, 80), "needs 1 checksum, but it has 3");
  EXPECT_EQ(fault_of(file, "added", 0, 9), "");
  EXPECT_EQ(file.content_digest(), "");
}

}  // namespace
}  // namespace shardwright
