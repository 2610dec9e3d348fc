// Replays the seeds of tools/fuzz, and gives each reader changed copies of its file of version 1.
// These changes know the formats, which libFuzzer's do not.
//
// SHARDWRIGHT_FUZZ_ROUNDS sets the copies of each file, and SHARDWRIGHT_FUZZ_SEED which they are.

#include <cstdlib>
#include <set>
#include <vector>

#include <gtest/gtest.h>

#include "shardwright/core/text.h"
#include "shardwright/tests/fuzz/mutate.h"
#include "shardwright/tests/fuzz/targets.h"

namespace shardwright {
namespace {

namespace fs = std::filesystem;
using enum FuzzRun::Outcome;

int64_t setting(const char* name, int64_t otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoll(text);
}

// A file that was accepted is often changed further, so that changes pile up.
void mutate_and_run(const FuzzTarget& target) {
  const std::string name = target.name;
  const FuzzRun run(target);
  const std::string donor = contents_of(version_1_file("config.json"));
  std::vector<std::string> accepted = {contents_of(version_1_file(name))};
  ASSERT_EQ(run(accepted.front()), kAccepted);
  const int64_t rounds = setting("SHARDWRIGHT_FUZZ_ROUNDS", 1000);
  Random random(setting("SHARDWRIGHT_FUZZ_SEED", 1));
  for (int64_t round = 0; round < rounds && !testing::Test::HasFailure(); ++round) {
    const int64_t count = std::ssize(accepted);
    std::string bytes =
        accepted[random.chance(0.1) ? 0 : random.between(count * 9 / 10, count - 1)];
    do {
      bytes = (name.ends_with(".json") ? mutate_json : mutate_safetensors)(bytes, donor, random);
    } while (random.chance(0.25));
    SCOPED_TRACE(name + ", round " + std::to_string(round) + ": " + printable(bytes));
    if (run(bytes) == kAccepted) accepted.push_back(bytes);
  }
  EXPECT_GT(std::ssize(accepted), rounds / 50) << name;
  EXPECT_LT(std::ssize(accepted), rounds * 9 / 10) << name;
}

TEST(Fuzz, ChangedFiles) {
  for (const FuzzTarget& target : fuzz_targets()) {
    if (fs::exists(version_1_file(target.name))) mutate_and_run(target);
  }
}

TEST(Fuzz, ChangedRequests) {
  Random random(setting("SHARDWRIGHT_FUZZ_SEED", 1));
  for (const FuzzTarget& target : fuzz_targets()) {
    if (!std::string_view(target.name).ends_with("_request")) continue;
    const FuzzRun run(target);
    const std::set<fs::directory_entry> seeds(
        fs::directory_iterator(fs::path("tests/fuzz/seeds") / target.name), {});
    int64_t accepted = 0;
    for (const fs::directory_entry& seed : seeds) {
      const std::string donor = contents_of(seed.path());
      const auto place_in = [&](const std::string& text) {
        return random.between(0, std::ssize(text) - 1);
      };
      for (int64_t round = setting("SHARDWRIGHT_FUZZ_ROUNDS", 1000); round > 0 && !HasFailure();
           --round) {
        std::string bytes = donor;
        const int64_t at = place_in(bytes);
        if (random.chance(0.5)) {
          bytes[at] = static_cast<char>(bytes[at] ^ 1 << random.between(0, 7));
        } else {
          const int64_t removed = random.between(0, 8);
          const int64_t from = place_in(donor);
          bytes.replace(at, removed, donor, from, random.between(0, 8));
        }
        SCOPED_TRACE(printable(bytes));
        accepted += run(bytes) == kAccepted ? 1 : 0;
      }
    }
    EXPECT_GT(accepted, 0) << target.name;
  }
}

// A seed's name says whether it is valid.
TEST(Fuzz, Seeds) {
  int seeds = 0;
  for (const FuzzTarget& target : fuzz_targets()) {
    const fs::path folder = fs::path("tests/fuzz/seeds") / target.name;
    if (!fs::exists(folder)) continue;
    const FuzzRun run(target);
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      const fs::path& seed = entry.path();
      SCOPED_TRACE(seed);
      EXPECT_EQ(run(contents_of(seed)) != kRefused, seed.filename().string().starts_with("valid-"));
      ++seeds;
    }
  }
  EXPECT_GT(seeds, 0);
}

}  // namespace
}  // namespace shardwright
