// What becomes of lookups when the checkpoint or the system lets them down.

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <thread>

#include "shardwright/core/deadline.h"
#include "shardwright/formats/input_file.h"
#include "shardwright/sharding/spill/mapped_file.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "tests/sharding/stored_table.h"

namespace shardwright {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr const char* kTable = "table 't' in 'ebc'";

// For this thread and those that it starts. With `flags`, only if the third argument has one.
void forbid(uint32_t call, uint32_t error, uint32_t flags = UINT32_MAX) {
  const uint8_t if_without = flags == UINT32_MAX ? 0 : 1;
  std::array<sock_filter, 6> steps = {{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
      BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, flags, 0, if_without),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{steps.size(), steps.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

class FileFaults : public StoredTable {
 protected:
  // As a fault of the disk would: the file's time stays.
  void flip_a_bit(int64_t rows_from_end) const {
    const fs::file_time_type modified = fs::last_write_time(path);
    std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
    const auto at = static_cast<int64_t>(fs::file_size(path)) - rows_from_end * kRowBytes;
    const int byte = file.seekg(at).get();
    file.seekp(at).put(static_cast<char>(byte ^ 1));
    file.close();
    fs::last_write_time(path, modified);
  }

  // Every descriptor of this process for the checkpoint becomes one for something else.
  void redirect_to(int other) const {
    for (const fs::directory_entry& entry : fs::directory_iterator("/proc/self/fd")) {
      std::error_code closed;
      if (fs::equivalent(entry, path, closed)) dup2(other, std::stoi(entry.path().filename()));
    }
  }
};

class DiskFaults : public FileFaults, public testing::WithParamInterface<DiskReader> {
 protected:
  ShardedModel open() const {
    write(20'000);
    const ShardedModel model = spilled(100'000, {.disk_reader = GetParam()});
    EXPECT_EQ(base_of(model, {19'999}), 0);
    return model;
  }
};

INSTANTIATE_TEST_SUITE_P(, DiskFaults, testing::Values(DiskReader::kIoUring, DiskReader::kPread),
                         [](const auto& test) { return std::string(name_of(test.param)); });

TEST_P(DiskFaults, ADamagedPageFailsOnlyTheRequestsThatReadIt) {
  const ShardedModel model = open();
  flip_a_bit(1000);
  const std::string error = outage([&] { base_of(model, ids_from(18'000, 1500)); });
  EXPECT_MENTIONS(error, kTable);
  EXPECT_MENTIONS(error, "differ from those that were loaded");
  EXPECT_EQ(base_of(model, ids_from(0, 18'900)), 0);
  EXPECT_MENTIONS(refusal([&] { spilled(100'000); }), "fails its checksum");
  flip_a_bit(1000);
  EXPECT_EQ(base_of(model, {19'000}), 0);
}

TEST_P(DiskFaults, ATruncatedFileIsAnError) {
  const ShardedModel model = open();
  fs::resize_file(path, fs::file_size(path) / 2);
  EXPECT_EQ(base_of(model, {19'999, 5}), 0);
  const std::string error = outage([&] { base_of(model, {15'000}); });
  EXPECT_MENTIONS(error, kTable);
  EXPECT_MENTIONS(error, "truncated");
}

TEST_P(DiskFaults, AFileThatIsRenamedOverGoesOnServingButOneThatIsCopiedOverFails) {
  const ShardedModel model = open();
  fs::create_hard_link(path, folder / "old");
  write(20'000, 1);
  EXPECT_EQ(base_of(model, ids_from(0, 5000)), 0);
  fs::copy_file(path, folder / "old", fs::copy_options::overwrite_existing);
  EXPECT_MENTIONS(outage([&] { base_of(model, {12'000}); }), kTable);
  model.reload(path);
  EXPECT_EQ(base_of(model, {12'000}), 1);
}

TEST_P(DiskFaults, AReadErrorIsNamed) {
  const ShardedModel model = open();
  redirect_to(FileDescriptor(::open(path.parent_path().c_str(), O_RDONLY)).get());
  const std::string error = outage([&] { base_of(model, ids_from(0, 5000)); });
  EXPECT_MENTIONS(error, kTable);
  EXPECT_MENTIONS(error, "Is a directory");
  EXPECT_EQ(base_of(model, {19'999}), 0);
}

TEST_F(FileFaults, WhereTheSystemForbidsIoUringOrDirectReadsThreadsGiveTheSameAnswers) {
  write(20'000);
  const auto stats_without = [&](uint32_t call, uint32_t error, uint32_t flags) {
    ServingStats stats;
    std::thread([&] {
      forbid(call, error, flags);
      const ShardedModel model = spilled(100'000);
      EXPECT_EQ(base_of(model, ids_from(0, 20'000)), 0);
      stats = model.stats();
    }).join();
    return stats;
  };
  EXPECT_EQ(stats_without(SYS_io_uring_setup, EPERM, UINT32_MAX).disk_reader, "pread");
  const ServingStats buffered = stats_without(SYS_openat, EINVAL, O_DIRECT);
  EXPECT_EQ(buffered.disk_reader, "pread");
  EXPECT_FALSE(buffered.direct_io);
}

// To io_uring an empty pipe is a disk that never answers. tests/server slows pread down.
TEST_F(FileFaults, ADiskThatGivesNoAnswerMeetsTheDeadlineWithAnError) {
  write(20'000);
  const ShardedModel model = spilled(100'000, {.read_timeout = 50ms});
  if (model.stats().disk_reader != "io_uring")
    GTEST_SKIP() << "this system forbids io_uring or O_DIRECT";
  EXPECT_EQ(base_of(model, {7}), 0);
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const FileDescriptor out(ends[0]);
  const FileDescriptor in(ends[1]);
  redirect_to(out.get());

  EXPECT_MENTIONS(outage([&] { base_of(model, {9000}); }), "the disk gave no answer for 50 ms");
  std::string error;
  for (int call = 0; call < 20; ++call) {
    const DeadlineScope scope(Deadline::clock::now() + 1ms);
    error = outage([&] { base_of(model, {9000}); });
    EXPECT_MENTIONS(error, kTable);
    EXPECT_MENTIONS(error, call < 15 ? "deadline passed" : "has yet to answer 16 earlier lookups");
  }
  EXPECT_EQ(base_of(model, {7}), 0);
}

TEST_F(FileFaults, AMappedFileThatChangesIsAnErrorUntilAReload) {
  for (const bool truncates : {true, false}) {
    write(20'000);
    fs::last_write_time(path, fs::last_write_time(path) - 1h);
    const ShardedModel model = mapped();
    truncates ? fs::resize_file(path, 5000) : void(std::fstream(path).seekp(50'000).put('x'));
    const std::string error = outage([&] { base_of(model, {15'000}); });
    EXPECT_MENTIONS(error, kTable);
    EXPECT_MENTIONS(error, truncates ? "truncated" : "changed");
    write(20'000, 2);
    model.reload(path);
    write(20'000, 3);
    EXPECT_EQ(base_of(model, {15'000}), 2);
  }
}

TEST_F(FileFaults, TheBackgroundCheckFindsDamageInAMappedTable) {
  write(1000);
  flip_a_bit(1);
  EXPECT_MENTIONS(refusal([&] { mapped(); }), "fails its checksum");

  write(100'000);
  flip_a_bit(1);
  const ShardedModel model = mapped();
  std::string error;
  const Deadline patience = Deadline::clock::now() + 60s;
  do {
    error = outage([&] { base_of(model, {0}); });
  } while (error == "<no error>" && Deadline::clock::now() < patience);
  EXPECT_MENTIONS(error, kTable);
  EXPECT_MENTIONS(error, "fails its checksum in rows 98304 to 99999");
}

TEST_F(FileFaults, APageThatVanishesUnderAReaderGivesZerosAndThenAnError) {
  const fs::path file = folder.write("file", std::string(100'000, 'x'));
  const fs::file_time_type modified = fs::last_write_time(file);
  const MappedFile mapping(std::make_shared<InputFile>(file));
  const auto last_byte = [&] {
    return *static_cast<const volatile std::byte*>(mapping.data() + 99'999);
  };
  EXPECT_EQ(last_byte(), std::byte{'x'});
  fs::resize_file(file, 10);
  EXPECT_EQ(last_byte(), std::byte{0});
  fs::resize_file(file, 100'000);
  fs::last_write_time(file, modified);
  EXPECT_MENTIONS(outage([&] { mapping.require_intact(); }), "could not read a page");
}

TEST_F(FileFaults, AnotherMappingsFaultStillEndsTheProcess) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto file = std::make_shared<InputFile>(folder.write("file", "x"));
  const MappedFile ours(file);
  const auto* other = static_cast<const volatile char*>(
      mmap(nullptr, 1 << 20, PROT_READ, MAP_SHARED, file->descriptor(), 0));
  EXPECT_DEATH(static_cast<void>(other[1 << 19]), "");
}

}  // namespace
}  // namespace shardwright
