#include "shardwright/formats/json.h"

#include <cmath>
#include <string>

#include "shardwright/core/limits.h"
#include "shardwright/core/model.h"
#include "shardwright/formats/json_writer.h"
#include "shardwright/formats/sizes.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

using std::string_literals::operator""s;

JsonValue json(std::string_view text) { return parse_json(text, "f.json"); }

std::string syntax_error(std::string_view text) {
  return refusal([&] { json(text); });
}

std::string utf16(std::u16string_view text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes += static_cast<char>(big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8);
  }
  return bytes;
}

TEST(Json, ReadsTextAsEditorsSaveIt) {
  const std::u16string wide = u"{\"name\": \"é表😀\",\r\n\"ids\": [1, 2]}";
  for (const std::string& text : {
           "\ufeff{\"name\": \"é表😀\", \"ids\": [1, 2]}"s,
           "// a\r{\"name\": /* \"b\",\n*/ \"é表😀\", # c\r\n\"ids\": [1, 2, /**/],\n} // d"s,
           R"({"name": "\u00e9\u8868\ud83d\ude00", "ids": [1.0, 2e0]})"s,
           utf16(wide, false),
           utf16(wide, true),
           utf16(u"\ufeff" + wide, false),
           utf16(u"\ufeff" + wide, true),
       }) {
    SCOPED_TRACE(printable(text));
    const JsonValue value = json(text);
    EXPECT_EQ(value.at("name").as_string(), "é表😀");
    EXPECT_EQ(value.at("ids").as_list([](const JsonValue& id) { return id.as_int(); }),
              (std::vector{1, 2}));
  }
}

TEST(Json, ReadsUtf16InBothByteOrders) {
  const std::u16string half(1, char16_t{0xd83d});
  const std::u16string commented = u"/* " + half + u" */ \"😀\" // " + half;
  for (const bool big_endian : {false, true}) {
    for (const std::u16string marks : {u"", u"\ufeff", u"\ufeff\ufeff"}) {
      const auto saved = [&](const std::u16string& text) {
        return utf16(marks + text, big_endian);
      };
      EXPECT_EQ(json(saved(commented)).as_string(), "😀");
      EXPECT_MENTIONS(syntax_error(saved(u"[\n\"a" + half + u"\"]")),
                      "line 2, column 3: this is half of a UTF-16 character");
      EXPECT_MENTIONS(syntax_error(saved(u"[]") + " "), "ends within a character");
      EXPECT_MENTIONS(syntax_error(saved(u"[] /* x")), "column 4: this comment is never closed");
    }
  }
}

TEST(Json, LeavesStringsThatLookLikeCommentsAlone) {
  EXPECT_EQ(json(R"(["a//b", "/*\"#*/,]", "\\", "c,}"])").as_strings(),
            (std::vector<std::string>{"a//b", "/*\"#*/,]", "\\", "c,}"}));
}

TEST(Json, WholeNumbersAreExactHoweverWritten) {
  EXPECT_EQ(json("4e7").as_int64(), 40'000'000);
  EXPECT_EQ(json("1.25E+2").as_int64(), 125);
  EXPECT_EQ(json("9007199254740993.0").as_int64(), (int64_t{1} << 53) + 1);
  EXPECT_EQ(json("9223372036854775807").as_int64(), INT64_MAX);
  EXPECT_EQ(json("-9223372036854775808").as_int64(), INT64_MIN);
  for (const char* text : {"1.5", "9007199254740992.5", "9223372036854775808", "1e19", "1e-400",
                           "1e-9999", "-9223372036854775809", "true", "null", "[1]"}) {
    EXPECT_MENTIONS(refusal([&] { json(text).as_int64(); }), "expected a whole number") << text;
  }
  EXPECT_MENTIONS(refusal([] { json("\"8\"").as_int(); }),
                  "without quotes, but found the text '8'");
  EXPECT_EQ(refusal([] { json("4294967297").as_int(1, 8); }),
            "f.json: expected a whole number from 1 to 8, but found 4294967297");
}

TEST(Json, SyntaxErrorsGiveLineAndColumn) {
  EXPECT_MENTIONS(syntax_error("{\r\n /* x\r\n */ \"é\": [1 2]}"), "f.json: line 3, column 13");
  EXPECT_MENTIONS(syntax_error("{\"a\": [1,"), "the text ends too early");
  EXPECT_MENTIONS(syntax_error("{'a': 1}"), "line 1, column 2");
  EXPECT_MENTIONS(syntax_error("[NaN]"), "a number must be finite");
  EXPECT_MENTIONS(syntax_error("[-Infinity]"), "a number must be finite");
  EXPECT_MENTIONS(syntax_error("[None]"), "write null");
  EXPECT_MENTIONS(syntax_error("{“a”: 1}"), "straight double quotes");
  EXPECT_MENTIONS(syntax_error("```json\n{}\n```"), "Markdown fence");
  EXPECT_MENTIONS(syntax_error("[,]"), "line 1, column 2");
  EXPECT_MENTIONS(syntax_error("[1,,]"), "line 1, column 4");
  EXPECT_MENTIONS(syntax_error("{} {}"), "line 1, column 4");
  EXPECT_MENTIONS(syntax_error("[1e999]"), "too large");
  EXPECT_MENTIONS(syntax_error("{}\n/* x"), "line 2, column 1: this comment is never closed");
  EXPECT_MENTIONS(syntax_error("{} \0 more"s), "NUL");
  EXPECT_MENTIONS(syntax_error("[\"caf\xe9\"]"), "save the file as UTF-8");
  EXPECT_MENTIONS(syntax_error(" // nothing\n"), "is empty");
  EXPECT_MENTIONS(syntax_error("\x1f\x8b\x08"), "gzip");
}

TEST(Json, ErrorsGiveThePath) {
  const JsonValue root = json(R"({"x": [[]], "t": [{}, {"a.b\u001b": {"pooling": "maen"}}]})");
  const JsonValue table = root.at("t").elements()[1].members()[0];
  EXPECT_MENTIONS(refusal([&] { table.at("pooling").as_enum<Pooling>(); }),
                  "f.json: t[1]['a.b\\x1b'].pooling: expected one of SUM, MEAN, NONE, but found "
                  "the text 'maen'");
  EXPECT_EQ(refusal([&] { root.at("y"); }), "f.json: 'y' is required");
  EXPECT_EQ(syntax_error(R"({"x": [1, {"a": 1, "b": [2], "a": 3}], "y": 2})"),
            "f.json: x[1]: the key 'a' is repeated; keep one");
}

TEST(Json, UnknownKeysNameTheNearest) {
  const JsonValue value = json(R"({"about": "any", "Ranks": [1]})");
  value.check_keys({"Ranks"});
  EXPECT_MENTIONS(refusal([&] { value.check_keys({"shards", "ranks"}); }),
                  "unknown key 'Ranks'; the nearest valid key is 'ranks'");
}

TEST(Json, MembersKeepTheirOrderAndNullIsAbsent) {
  const JsonValue value = json(R"({"z": {"k": 1}, "about": "text", "a": null})");
  ASSERT_EQ(value.members().size(), 3);
  ASSERT_EQ(value.named_members().size(), 2);
  EXPECT_EQ(value.named_members()[0].key(), "z");
  EXPECT_EQ(value.named_members()[1].key(), "a");
  EXPECT_FALSE(value.find("a"));
  EXPECT_FALSE(value.find("k"));
}

TEST(Json, LimitsAreNamed) {
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_TRUE(json(nested(kMaxJsonDepth)).is_array());
  EXPECT_MENTIONS(syntax_error(nested(kMaxJsonDepth + 1)), "limit of 64");
  EXPECT_MENTIONS(syntax_error(std::string(1'000'000, '[')), "limit of 64");

  const ScratchFolder folder;
  std::filesystem::resize_file(folder.write("big.json", "{}"), kMaxJsonBytes + 1);
  EXPECT_MENTIONS(refusal([&] { read_json_file(folder / "big.json"); }), "limit of 256.00 MiB");
  EXPECT_MENTIONS(refusal([&] { read_json_file(folder / "none.json"); }), "No such file");
  EXPECT_MENTIONS(refusal([&] { read_json_file(folder / ""); }), "is a folder");
}

TEST(Sizes, TakeDecimalAndBinaryUnits) {
  EXPECT_EQ(parse_size("80GiB"), 85'899'345'920);
  EXPECT_EQ(parse_size(" 16 gb "), 16'000'000'000);
  EXPECT_EQ(parse_size("1.1\u00a0TB"), 1'100'000'000'000);
  EXPECT_EQ(parse_size("0.5Ki"), 512);
  EXPECT_EQ(parse_size("4e9"), 4'000'000'000);
  EXPECT_EQ(parse_size("9223372036854775807B"), INT64_MAX);
  for (const char* text : {"", "GB", "80G", "-1GB", "1.5", "1,5GB", "nan", "0x10", "8 GB more"}) {
    EXPECT_MENTIONS(refusal([&] { parse_size(text); }), "is not a size") << text;
  }
  EXPECT_MENTIONS(refusal([] { parse_size("8192PiB"); }), "too large");
}

TEST(JsonWriter, LaysOutLinesAndLeaves) {
  JsonWriter writer;
  writer.begin_object().field("pooling", Pooling::kMean).field("ok", true);
  writer.field("numbers", std::vector{0.1, 3.0, 1e300, std::nan("")});
  writer.optional_field("absent", std::optional<int>()).field("none", std::optional<int>());
  writer.key("empty").begin_array().end().key("rows").begin_array();
  writer.begin_object(JsonLayout::kOneLine).key("a").begin_object().field("b", INT64_MIN);
  EXPECT_EQ(writer.end().end().value("x").end().end().finish(), R"({
  "pooling": "MEAN",
  "ok": true,
  "numbers": [0.1, 3, 1e+300, null],
  "none": null,
  "empty": [],
  "rows": [
    {"a": {"b": -9223372036854775808}},
    "x"
  ]
}
)");
}

TEST(JsonWriter, AnyBytesGiveValidJson) {
  const std::string text = "\"\\\n\t\0\x1b\x7f\u009b\u00a0é表😀"s;
  const std::string written = JsonWriter().value(text).finish();
  EXPECT_EQ(printable(written), written);
  EXPECT_EQ(json(written).as_string(), text);
  // A stray byte, an overlong form, a surrogate and a cut character.
  EXPECT_EQ(json(JsonWriter().value("\xff|\xc0\x80|\xed\xa0\x80|\xe8").finish()).as_string(),
            "\ufffd|\ufffd\ufffd|\ufffd\ufffd\ufffd|\ufffd");
}

}  // namespace
}  // namespace shardwright
