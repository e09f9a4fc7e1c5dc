#include "base/disk_store.h"

#include <sys/resource.h>

#include <csignal>

#include "support.h"

namespace fulmen::test {
namespace {

namespace fs = std::filesystem;

std::span<const std::byte> bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

TEST(Digests, EqualThePublishedValues) {
  EXPECT_EQ(to_hex(sha256("")), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  EXPECT_EQ(to_hex(sha256("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq")),
            "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
  EXPECT_EQ(to_hex(sha256(std::string(1000000, 'a'))),
            "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
  EXPECT_EQ(fast_hash({}), 0xEF46DB3751D8E999);
  EXPECT_EQ(fast_hash(bytes_of("Nobody inspects the spammish repetition")), 0xFBCEA83C8A378BF1);
}

class DiskStores : public testing::Test {
 protected:
  DiskStore open(int64_t entries = 100) {
    return {folder.path, 4096 * entries, [this](const std::string& line) { warnings.push_back(line); }};
  }

  static std::string read(DiskStore& store, const std::string& name) {
    std::vector<std::byte> blob;
    return store.read(sha256(name), 4000, blob) ? std::string(reinterpret_cast<const char*>(blob.data()), blob.size())
                                                : "absent";
  }

  static void write(DiskStore& store, const std::string& name) { store.write(sha256(name), bytes_of("of " + name)); }
  static std::string file_of(const std::string& name) { return to_hex(sha256(name)); }

  TemporaryFolder folder;
  std::vector<std::string> warnings;
};

TEST_F(DiskStores, ReadVersionOne) {
  using namespace std::string_literals;
  const Digest key = sha256("sample");
  folder.write(file_of("sample"), "fulmen\1\0\47\0\0\0\0\0\0\0\xF1\x8B\x37\x8A\x3C\xA8\xCE\xFB"s +
                                      std::string(key.begin(), key.end()) + "Nobody inspects the spammish repetition");
  DiskStore store = open();
  EXPECT_EQ(read(store, "sample"), "Nobody inspects the spammish repetition");
}

TEST_F(DiskStores, TakeAnyChangedCutOrMovedEntryForAbsent) {
  DiskStore store = open();
  write(store, "a");
  EXPECT_EQ(fs::status(folder.path / file_of("a")).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(fs::status(folder.path).permissions(), fs::perms::owner_all);
  const std::string sound = read_file(folder.path / file_of("a"));
  const auto read_as = [&](const std::string& name, const std::string& contents) {
    folder.write(file_of(name), contents);
    DiskStore next = open();
    return read(next, name);
  };
  for (std::size_t i = 0; i < sound.size(); ++i) {
    std::string changed = sound;
    changed[i] ^= 1;
    EXPECT_EQ(read_as("a", changed), "absent") << i;
    EXPECT_EQ(read_as("a", sound.substr(0, i)), "absent") << i;
  }
  EXPECT_EQ(read_as("a", sound + "x"), "absent");
  EXPECT_EQ(read_as("b", sound), "absent");
  EXPECT_EQ(read_as("a", sound), "of a");
}

TEST_F(DiskStores, KeepTheLatestUsedWithinOneLimitAndLeaveOtherFilesAlone) {
  folder.write("notes.txt", std::string(100000, 'x'));
  DiskStore first = open(3);
  for (const char* name : {"a", "b", "c"}) write(first, name);
  EXPECT_TRUE(first.renew(sha256("a")));
  DiskStore second = open(3);
  write(second, "d");
  fs::last_write_time(folder.path, {});  // as its time stamps are coarse
  first.refresh();
  write(first, "e");
  for (const std::string name : {"a", "d", "e"}) EXPECT_EQ(read(first, name), "of " + name);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path), {}), 4);
}

TEST_F(DiskStores, WarnOnceAndLeaveNothingWhenWritesFail) {
  DiskStore store = open();
  rlimit usual = {};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight = {58, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  for (const char* name : {"a", "b"}) write(store, name);
  setrlimit(RLIMIT_FSIZE, &usual);
  static_cast<void>(std::signal(SIGXFSZ, handler));
  EXPECT_EQ(warnings.size(), 1);
  EXPECT_TRUE(fs::is_empty(folder.path));
  write(store, "a");
  EXPECT_EQ(read(store, "a"), "of a");
}

}  // namespace
}  // namespace fulmen::test
