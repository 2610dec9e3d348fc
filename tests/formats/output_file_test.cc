#include "shardwright/formats/output_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <string>

#include "shardwright/formats/json.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

namespace fs = std::filesystem;

std::string path_of(const FileDescriptor& descriptor) {
  return "/dev/fd/" + std::to_string(descriptor.get());
}

TEST(OutputFile, ReplacesAnEarlierFileOnlyAtCommit) {
  const ScratchFolder folder;
  const fs::path path = folder.write("out", "the earlier file");
  const fs::perms permissions =
      fs::perms::owner_read | fs::perms::owner_write | fs::perms::group_read;
  fs::permissions(path, permissions);
  OutputFile(path).write("abandoned");
  EXPECT_EQ(folder.entries(), 1);

  OutputFile file(path);
  file.write("ne");
  file.write("w");
  EXPECT_EQ(contents_of(path), "the earlier file");
  file.commit();
  EXPECT_EQ(contents_of(path), "new");
  EXPECT_EQ(fs::status(path).permissions(), permissions);
  EXPECT_EQ(folder.entries(), 1);
}

TEST(OutputFileDeathTest, AKillLeavesTheEarlierFileAlone) {
  const ScratchFolder folder;
  const fs::path path = folder.write("out", "earlier");
  const auto write_and_die = [&] {
    OutputFile file(path);
    file.write("half");
    raise(SIGKILL);
  };
  EXPECT_EXIT(write_and_die(), testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(contents_of(path), "earlier");
  const FileDescriptor nameless(open((folder / "").c_str(), O_TMPFILE | O_WRONLY, 0600));
  EXPECT_EQ(folder.entries(), nameless ? 1 : 2);
}

// A limit on file size stands in for the full disk.
TEST(OutputFileDeathTest, AFullDiskIsTheMachinesFault) {
  const ScratchFolder folder;
  const fs::path path = folder.write("out", "earlier");
  const auto overfill = [&] {
    const rlimit limit{4096, 4096};
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &limit);
    try {
      write_text_file(path, std::string(10'000, 'x'));
    } catch (const Error& error) {
      std::fputs(error.what(), stderr);
      _exit(error.kind() == ErrorKind::kUnavailable ? 1 : 2);
    }
  };
  EXPECT_EXIT(overfill(), testing::ExitedWithCode(1), "cannot write '.*out'");
  EXPECT_EQ(contents_of(path), "earlier");
  EXPECT_EQ(folder.entries(), 1);
}

TEST(OutputFile, ABadPathIsRefusedAtOnce) {
  const ScratchFolder folder;
  fs::create_symlink("loop", folder / "loop");
  const auto error = [](const fs::path& path) {
    return refusal([&] { const OutputFile file(path); });
  };
  EXPECT_MENTIONS(error(folder / "missing/out"), "missing' does not exist");
  EXPECT_MENTIONS(error(folder / "missing/"), "does not exist");
  EXPECT_MENTIONS(error(folder / ""), "Is a directory");
  EXPECT_MENTIONS(error(folder.write("file", "") / "out"), "Not a directory");
  EXPECT_MENTIONS(error(folder / "loop"), "symbolic links");
  EXPECT_MENTIONS(error(""), "is empty");
}

TEST(OutputFile, WritesThroughALink) {
  const ScratchFolder folder;
  fs::create_symlink("target", folder / "link");
  for (const char* text : {"created", "replaced"}) {
    write_text_file(folder / "link", text);
    EXPECT_TRUE(fs::is_symlink(folder / "link"));
    EXPECT_EQ(contents_of(folder / "target"), text);
  }
  EXPECT_MENTIONS(refusal([&] { require_different_files(folder / "link", folder / "target"); }),
                  "is also the input");
  EXPECT_NO_THROW(require_different_files(folder / "new", folder / "target"));
}

TEST(OutputFile, APipeGetsCommittedBytesInOrder) {
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  const FileDescriptor reader(ends[0]);
  {
    const FileDescriptor writer(ends[1]);
    OutputFile(path_of(writer)).write("abandoned");
    OutputFile file(path_of(writer));
    file.write_at(2, std::as_bytes(std::span("2]", 2)));
    file.write("[1");
    file.commit();
  }
  EXPECT_EQ(read_json_file(path_of(reader)).elements().at(0).as_int(), 12);
}

TEST(OutputFile, ARedirectedDescriptorKeepsItsPlace) {
  const ScratchFolder folder;
  const FileDescriptor redirected(open(folder.write("log", "").c_str(), O_WRONLY));
  fs::create_symlink(path_of(redirected), folder / "stdout");
  ASSERT_EQ(write(redirected.get(), "a", 1), 1);
  write_text_file(folder / "stdout", "b");
  ASSERT_EQ(write(redirected.get(), "c", 1), 1);
  EXPECT_EQ(contents_of(folder / "log"), "abc");
}

}  // namespace
}  // namespace shardwright
