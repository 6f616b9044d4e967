// The readers of states, checkpoint containers and IDX files, on whole and on damaged input.
#include <samestep/order/state.h>

#include "base/error.h"
#include "base/record.h"
#include "idx.h"
#include "support.h"
#include "train/checkpoint/entry_file.h"

namespace samestep {
namespace {

constexpr std::string_view kState =
    R"({"version":1,"epoch":2,"position":8,"size":24,"seed":"18446744073709551615","order":"torch"})";

std::string replaced(std::string_view from, std::string_view to) {
  std::string json(kState);
  return json.replace(json.find(from), from.size(), to);
}

TEST(State, SurvivesEditors) {
  const State state = State::from_json(kState);
  EXPECT_EQ(state.to_json(), kState);
  EXPECT_EQ(State::from_json("\xEF\xBB\xBF" + replaced(",", " ,\r\n\t") + "\r\n"), state);
  EXPECT_EQ(State::from_json(replaced(R"("18446744073709551615")", "18446744073709551615")), state);
  EXPECT_EQ(State::from_json(replaced(R"("18446744073709551615")", "-1")), state);
}

TEST(State, RefusesDamage) {
  for (size_t size = 0; size < kState.size(); ++size) {
    EXPECT_TRUE(throws([&] { State::from_json(kState.substr(0, size)); }, {"damaged"}));
  }
  EXPECT_TRUE(throws([] { State::from_json(replaced(":1,", ":2,")); }, {"version 2", "Upgrade"}));
  EXPECT_TRUE(throws([] { State::from_json(replaced(":8", ":25")); }, {"position", "24", "25"}));
  EXPECT_TRUE(throws([] { State::from_json(replaced(":2,", ":-2,")); }, {"epoch", "-2"}));
  EXPECT_TRUE(throws([] { State::from_json(replaced(":8", ":8.5")); }, {"position", "8.5"}));
  EXPECT_TRUE(throws([] { State::from_json(replaced("seed", "sead")); }, {"no field seed"}));
}

TEST(NestedJson, FallsApartOneLevelAtATime) {
  const std::string_view json = R"({"dict": [ ["a]\"", {"x":[1,{}]}], 2 ,"}"], "n": 3})";
  const Record outer = Record::parse(json, /*nested=*/true);
  EXPECT_EQ(outer.integer("n"), 3);
  EXPECT_EQ(parse_items(outer.get("dict")),
            (std::vector<std::string_view>{R"(["a]\"", {"x":[1,{}]}])", "2", R"("}")"}));
  EXPECT_TRUE(parse_items("[]").empty());
  for (size_t size = 0; size < json.size(); ++size) {
    EXPECT_TRUE(throws([&] { Record::parse(json.substr(0, size), /*nested=*/true); }, {})) << size;
  }
  EXPECT_TRUE(throws([] { parse_items(std::string(1'000'000, '[')); }, {}));
}

TEST(Text, ControlCharactersAreEscaped) {
  EXPECT_EQ(printable("a\x1b[2J\xc2\x9b é\xff"), R"(a\x1b[2J\xc2\x9b é\xff)");
}

void write_entry(const std::filesystem::path& path, bool commit) {
  EntryWriter writer(path, 1);
  const std::string payload(commit ? 5 : 3 << 20, 'x');
  writer.add({.name = "a", .type = "uint8", .shape = {5}, .bytes = payload.size()}, payload.data());
  if (commit) {
    writer.commit();
  } else {
    EXPECT_TRUE(throws<FileError>([&] { write_entry(path, true); }, {"another process"}));
  }
}

std::string read_entry(const std::filesystem::path& path) {
  std::string room;
  const EntryFile file(
      path, [&](const EntryHead& head) { return (room = std::string(head.bytes, ' ')).data(); });
  return room;
}

TEST(EntryFile, NoticesEveryFlippedBitAndEveryCut) {
  const Folder folder;
  write_entry(folder / "whole", true);
  EXPECT_EQ(read_entry(folder / "whole"), "xxxxx");
  const std::string whole = read_file(folder / "whole");
  for (size_t bit = 0; bit < 8 * whole.size(); ++bit) {
    std::string damaged = whole;
    damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ (1 << (bit % 8)));
    for (const std::string& contents : {damaged, whole.substr(0, bit / 8), whole + "x"}) {
      write_file(folder / "damaged", contents);
      ASSERT_TRUE(throws([&] { read_entry(folder / "damaged"); }, {"load_checkpoint", "damaged"}));
    }
  }
}

TEST(EntryFile, AnUnfinishedWriteLeavesTheOldFileAndNothingElse) {
  const Folder folder;
  write_entry(folder / "file", true);
  write_entry(folder / "file", false);
  EXPECT_EQ(read_entry(folder / "file"), "xxxxx");
  EXPECT_FALSE(std::filesystem::exists(folder / "file.partial"));
}

TEST(Idx, ReadsWholeFilesOnly) {
  const Folder folder;
  const std::string whole(
      "\0\0\x08\x02\0\0\0\x02\0\0\0\x03"
      "abcdef",
      18);
  write_file(folder / "file", whole);
  EXPECT_EQ(read_idx(folder / "file", 2).shape, (Indices{2, 3}));
  EXPECT_EQ(read_idx(folder / "file", 2).bytes.back(), 'f');
  EXPECT_TRUE(throws<std::runtime_error>([&] { read_idx(folder / "file", 3); }, {"3 dimensions"}));
  EXPECT_TRUE(
      throws<std::runtime_error>([&] { read_idx(folder / "none", 2); }, {"cannot be opened"}));
  for (const std::string& damaged :
       {whole.substr(0, 17), whole + "g", whole.substr(0, 4) + std::string(8, '\xff')}) {
    write_file(folder / "file", damaged);
    EXPECT_TRUE(
        throws<std::runtime_error>([&] { read_idx(folder / "file", 2); }, {"Fetch it again"}));
  }
}

}  // namespace
}  // namespace samestep
