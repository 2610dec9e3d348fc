#include "shardwright/server/protocol/json_codec.h"

#include <gtest/gtest.h>

#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"

namespace shardwright::server {
namespace {

InferRequest decode(std::string_view datatype, std::string_view shape, std::string_view data) {
  return decode_json_request(
      {fmt::format(R"({{"inputs": [{{"data": {}, "name": "x", "shape": {}, "datatype": "{}"}}]}})",
                   data, shape, datatype)});
}

// The data as a response would have it.
std::string echo(std::string_view datatype, std::string_view shape, std::string_view data) {
  const InferRequest request = decode(datatype, shape, data);
  const std::string json = encode_json_response(request, {"1", request.inputs}).bytes;
  const size_t begin = json.rfind('[');
  return json.substr(begin, json.find(']', begin) + 1 - begin);
}

TEST(JsonCodec, EveryTypeKeepsItsExtremes) {
  for (const auto& [datatype, data] : std::vector<std::pair<std::string, std::string>>{
           {"BOOL", "[true,false]"},
           {"INT8", "[-128,127]"},
           {"UINT16", "[0,65535]"},
           {"INT32", "[-2147483648,2147483647]"},
           {"INT64", "[-9223372036854775808,9223372036854775807]"},
           {"UINT64", "[9007199254740993,18446744073709551615]"},
           {"FP16", "[-65504,0.5]"},
           {"BF16", R"([-1.5,"Infinity"])"},
           {"FP32", "[3.4028235e+38,1e-45]"},
           {"FP32", R"(["NaN","-Infinity"])"},
           {"FP64", "[0.1,-0]"}}) {
    EXPECT_EQ(echo(datatype, "[2]", data), data);
  }
}

TEST(JsonCodec, TakesOtherSpellings) {
  EXPECT_EQ(echo("INT64", "[2,2]", R"([[1.0 , 4e3], ["9007199254740993", -0]])"),
            "[1,4000,9007199254740993,0]");
  EXPECT_EQ(echo("FP32", "[2,1]", "[NaN, 1e-60]"), R"(["NaN",0])");
  EXPECT_EQ(echo("FP32", "[2,0]", "[[],[]]"), "[]");
  EXPECT_EQ(echo("FP32", "[]", "[7]"), "[7]");
}

TEST(JsonCodec, NamesTheTensorAndTheValue) {
  for (const auto& [datatype, shape, data, words] : std::vector<std::array<std::string, 4>>{
           {"INT8", "[1]", "[128]", "'128', which INT8"},
           {"INT32", "[1]", "[-2147483649]", "'-2147483649'"},
           {"UINT8", "[1]", "[-1]", "'-1'"},
           {"BOOL", "[1]", "[2]", "'2'"},
           {"INT64", "[2]", "[0, 18446744073709551616]", "element 1 is '18446744073709551616'"},
           {"INT64", "[1]", "[-9223372036854775809]", "'-9223372036854775809'"},
           {"INT64", "[1]", "[9007199254740993.0]", "'9007199254740993.0'"},
           {"INT64", "[1]", "[null]", "'null'"},
           {"INT64", "[1]", "[{}]", "'{'"},
           {"FP32", "[1]", "[1e39]", "'1e39'"},
           {"FP16", "[1]", "[70000]", "'70000'"},
           {"FP32", "[3]", "[1, 2]", "needs 3 elements"},
           {"FP32", "[1]", "[1, 2]", "more elements"},
           {"FP32", "[2]", "[1 2]", "needs 2 elements"},
           {"FP32", "[1000000000000]", "[1]", "at most 1 element"},
           {"FP32", "[2,3]", "[[1, 2], [3, 4], [5, 6]]", "nested exactly"},
           {"FP32", "[2,2]", "[[1, 2], 3, 4]", "nested exactly"},
           {"FP32", "[1]", std::string(10'000, '[') + std::string(10'000, ']'), "nested exactly"},
           {"FP32", "[-1]", "[1]", "negative size"},
           {"FP32", "[1.5]", "[1]", "whole numbers"},
           {"FP32", "[4294967296, 0]", "[]", "too large"},
           {"FP32", "[4294967296, 4294967296]", "[]", "too large"},
           {"FP32", "[1]", "1", "must be an array"},
           {"BYTES", "[1]", "[1]", "'BYTES' is not one of"}}) {
    const std::string message = refusal([&] { decode(datatype, shape, data); });
    EXPECT_MENTIONS(message, "input 'x'");
    EXPECT_MENTIONS(message, words);
  }
}

TEST(JsonCodec, BinaryTensorsMustFillTheBodyExactly) {
  const std::string json =
      R"({"inputs": [{"name": "x", "shape": [2], "datatype": "INT16", "parameters": {"binary_data_size": 4}}]})";
  const auto with = [&](const std::string& bytes) {
    return decode_json_request({json + bytes, json.size()});
  };
  EXPECT_EQ(with("\1\1\xff\xff").inputs[0].values(), (std::vector<double>{257, -1}));
  EXPECT_MENTIONS(refusal([&] { with("abc"); }), "only 3 follow");
  EXPECT_MENTIONS(refusal([&] { with("abcde"); }), "1 byte of no input");
  EXPECT_MENTIONS(refusal([&] { decode_json_request({json, 1000}); }), "Length is 1000");
}

TEST(JsonCodec, RefusesWhatCouldBeReadInTwoWays) {
  for (const auto& [json, words] : std::vector<std::pair<std::string, std::string>>{
           {R"({"inputs": [], "inputs": []})", "'inputs' twice"},
           {R"({"outputs": [{"name": "a"}, {"name": "a"}]})", "output 'a' twice"},
           {R"({"ouputs": []})", "did you mean 'outputs'"},
           {R"({"parameters": {"keys": ["a"]}})", "parameter 'keys' must be"},
           {R"({"parameters": {"timeout": "1s"}})", "parameter 'timeout' is '1s'"},
           {R"({"outputs": [{"name": "a", "parameters": {"classification": 2}}]})",
            "'classification'"},
           {R"({} {})", "more text"}}) {
    EXPECT_MENTIONS(refusal([&] { decode_json_request({json}); }), words);
  }
}

}  // namespace
}  // namespace shardwright::server
