#include <simdjson.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "shardwright/core/text.h"
#include "shardwright/server/protocol/json_codec.h"

namespace shardwright::server {
namespace {

namespace json = simdjson::ondemand;
using enum json::json_type;

static_assert(kJsonPaddingBytes >= simdjson::SIMDJSON_PADDING);

// A thread keeps its parsers' buffers, unless the JSON is larger than this.
constexpr size_t kKeptJsonBytes = 1 << 20;

struct Parsers {
  json::parser request;
  json::parser data;  // An input's data is read after its other fields, wherever it stands.
};

std::string_view token_of(json::value& value) {
  const std::string_view token = value.raw_json_token();
  return token.substr(0, token.find_last_not_of(" \t\r\n") + 1);
}

template <typename Number>
bool parse_all(std::string_view text, Number& number) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end();
}

void require(json::value& value, json::json_type type, std::string_view what) {
  if (value.type() == type) return;
  refuse("{} must be {}, but starts with {}", what,
         type == array    ? "an array"
         : type == object ? "an object"
                          : "a string",
         in_quotes(token_of(value)));
}

std::string_view text_of(json::value& value, std::string_view what) {
  require(value, string, what);
  return value.get_string();
}

// Calls take(index in `known`, value) for each field. Others are ignored if they hold no nesting.
template <size_t N, typename Take>
void for_each_field(json::value& parent, std::string_view what,
                    const std::array<std::string_view, N>& known, const Take& take) {
  require(parent, object, what);
  std::array<bool, N> is_seen = {};
  for (json::field field : parent.get_object()) {
    const std::string_view key = field.unescaped_key();
    json::value value = field.value();
    const size_t index = std::ranges::find(known, key) - known.begin();
    if (index == N) {
      if (value.is_scalar()) continue;
      refuse("{} has an unknown field {}{}", what, in_quotes(key),
             did_you_mean(key.substr(0, kMaxNameBytes), known));
    }
    if (std::exchange(is_seen[index], true)) refuse("{} has field {} twice", what, in_quotes(key));
    if (token_of(value) != "null") take(key, value);
  }
}

template <typename Take>
void for_each_parameter(json::value& parameters, const Take& take) {
  require(parameters, object, "'parameters'");
  for (json::field field : parameters.get_object()) {
    const std::string_view name = field.unescaped_key();
    json::value value = field.value();
    const std::string_view token = token_of(value);
    if (int64_t whole = 0; parse_all(token, whole)) {
      take(name, whole);
    } else if (double real = 0; parse_all(token, real)) {
      take(name, real);
    } else if (token == "true" || token == "false") {
      take(name, token == "true");
    } else if (token.starts_with('"')) {
      take(name, value.get_string().value());
    } else if (token != "null") {
      refuse("parameter {} must be a string, a number or a boolean, but starts with {}",
             in_quotes(name), in_quotes(token));
    }
  }
}

// Reads "data", which is flat or nested as the shape is.
class DataReader {
 public:
  explicit DataReader(InputBuilder& input) : input_(input) {}

  void read(json::value& data) {
    read_array(data, 0);
    if (next_ != input_.elements()) input_.refuse_count(counted(next_, "element"));
  }

 private:
  // NOLINTNEXTLINE(misc-no-recursion): at most kMaxDimensions deep.
  void read_array(json::value& values, size_t depth) {
    const std::vector<int64_t>& shape = input_.spec().shape;
    int64_t count = 0;
    int64_t arrays = 0;
    for (json::value value : values.get_array()) {
      ++count;
      if (const std::string_view token = token_of(value); !token.starts_with('[')) {
        read_element(token);
        continue;
      }
      if (depth + 1 >= shape.size()) refuse_nesting();
      ++arrays;
      read_array(value, depth + 1);
    }
    if (depth == 0 && arrays == 0) return;
    if (count != shape[depth] || (depth + 1 < shape.size() && arrays != count)) refuse_nesting();
  }

  // A number may stand in quotes, for clients that would round an id or cannot write NaN.
  void read_element(std::string_view token) {
    if (next_ == input_.elements()) input_.refuse_count("more elements");
    const bool is_quoted = token.size() >= 2 && token.starts_with('"');
    if (!store(is_quoted ? token.substr(1, token.size() - 2) : token))
      input_.refuse_element(next_, token);
    ++next_;
  }

  bool store(std::string_view text) {
    const Datatype::Kind kind = input_.datatype().kind;
    if (kind == Datatype::Kind::kBool && (text == "true" || text == "false")) {
      return input_.set(next_, int64_t{text == "true" ? 1 : 0});
    }
    if (kind != Datatype::Kind::kFloat) {
      if (int64_t whole = 0; parse_all(text, whole)) return input_.set(next_, whole);
      if (uint64_t large = 0; parse_all(text, large)) return input_.set(next_, large);
    }
    double real = 0;
    return parse_all(text, real) && input_.set(next_, real);
  }

  [[noreturn]] void refuse_nesting() const {
    input_.refuse_as("its data must be flat, or nested exactly as " + input_.spec().describe());
  }

  InputBuilder& input_;
  int64_t next_ = 0;
};

class RequestReader {
 public:
  RequestReader(const std::string& body, size_t json_bytes, Parsers& parsers)
      : body_(body),
        binary_(std::string_view(body).substr(json_bytes)),
        parsers_(parsers),
        document_(parsers.request.iterate(body.data(), json_bytes, body.capacity())) {}

  InferRequest read() && {
    if (document_.type() != object) refuse("the request must be a JSON object");
    json::value root = document_.get_value();
    constexpr std::array<std::string_view, 4> kFields = {"id", "parameters", "inputs", "outputs"};
    for_each_field(root, "the request", kFields, [&](std::string_view key, json::value& value) {
      if (key == "id") {
        request_.id = checked_name(text_of(value, "'id'"), "'id'");
      } else if (key == "parameters") {
        for_each_parameter(value, [&](std::string_view name, const Parameter& given) {
          set_parameter(request_, name, given);
        });
      } else {
        require(value, array, in_quotes(key));
        int64_t count = 0;
        for (json::value tensor : value.get_array()) {
          check_tensor_count(++count);
          key == "inputs" ? read_input(tensor) : read_output(tensor);
        }
      }
    });
    if (!document_.at_end()) refuse("the request has more text after its JSON object");
    if (!binary_.empty())
      refuse("the request ends with {} of no input", counted(std::ssize(binary_), "byte"));
    check_names(request_);
    return std::move(request_);
  }

 private:
  struct InputFields {
    std::optional<std::string_view> name;
    std::optional<std::string_view> datatype;
    std::optional<std::string_view> shape;  // As JSON, like the next.
    std::optional<std::string_view> data;
    std::optional<Parameter> binary_bytes;
  };

  void read_input(json::value& tensor) {
    InputFields fields;
    constexpr std::array<std::string_view, 5> kFields = {"name", "datatype", "shape", "parameters",
                                                         "data"};
    for_each_field(tensor, "an input", kFields, [&](std::string_view key, json::value& value) {
      if (key == "name") fields.name = text_of(value, "an input's 'name'");
      if (key == "datatype") fields.datatype = text_of(value, "an input's 'datatype'");
      if (key == "shape") fields.shape = value.raw_json().value();
      if (key == "data") fields.data = value.raw_json().value();
      if (key != "parameters") return;
      for_each_parameter(value, [&](std::string_view name, const Parameter& given) {
        if (name == "binary_data_size") fields.binary_bytes = given;
      });
    });
    if (!fields.name) refuse("input {} has no 'name'", request_.inputs.size());
    if (!fields.datatype || !fields.shape) {
      refuse("input {} has no '{}'", in_quotes(*fields.name), fields.shape ? "datatype" : "shape");
    }
    try {
      InputBuilder input(*fields.name, *fields.datatype, read_shape(fields));
      if (fields.data.has_value() == fields.binary_bytes.has_value()) {
        input.refuse_as("it needs either 'data' or the parameter 'binary_data_size'");
      }
      request_.inputs.push_back(fields.data ? read_data(std::move(input), fields)
                                            : read_binary(std::move(input), *fields.binary_bytes));
    } catch (const simdjson::simdjson_error& error) {
      refuse("input {} is not valid JSON: {}", in_quotes(*fields.name), error.what());
    }
  }

  json::document open_array(std::string_view text, const InputFields& fields,
                            std::string_view key) {
    if (!text.starts_with('[')) {
      refuse("input {}: its '{}' is {}, but must be an array", in_quotes(*fields.name), key,
             in_quotes(text));
    }
    return parsers_.data.iterate(text.data(), text.size(),
                                 body_.capacity() - (text.data() - body_.data()));
  }

  std::vector<int64_t> read_shape(const InputFields& fields) {
    std::vector<int64_t> shape;
    json::document sizes = open_array(*fields.shape, fields, "shape");
    for (json::value size : sizes.get_array()) {
      if (!parse_all(token_of(size), shape.emplace_back())) {
        refuse("input {}: its shape is {}, but must list whole numbers", in_quotes(*fields.name),
               in_quotes(*fields.shape));
      }
      if (std::ssize(shape) > kMaxDimensions) break;
    }
    return shape;
  }

  DenseTensor read_data(InputBuilder input, const InputFields& fields) {
    json::document data = open_array(*fields.data, fields, "data");
    if (const int64_t most = std::ranges::count(*fields.data, ',') + 1; input.elements() > most) {
      input.refuse_count("at most " + counted(most, "element"));
    }
    input.allocate();
    json::value values = data.get_value();
    DataReader(input).read(values);
    return std::move(input).finish();
  }

  DenseTensor read_binary(InputBuilder input, const Parameter& stated) {
    const int64_t* const bytes = std::get_if<int64_t>(&stated);
    if (bytes == nullptr || *bytes < 0)
      input.refuse_as("'binary_data_size' must be a number of bytes");
    if (*bytes > std::ssize(binary_)) {
      input.refuse_as(
          fmt::format("'binary_data_size' is {}, but only {} follow the JSON that "
                      "Inference-Header-Content-Length measures",
                      *bytes, binary_.size()));
    }
    const std::string_view own = binary_.substr(0, *bytes);
    binary_.remove_prefix(*bytes);
    return std::move(input).from_bytes(own);
  }

  void read_output(json::value& tensor) {
    RequestedOutput& output = request_.outputs.emplace_back();
    constexpr std::array<std::string_view, 2> kFields = {"name", "parameters"};
    for_each_field(tensor, "an output", kFields, [&](std::string_view key, json::value& value) {
      if (key == "name") {
        output.name = checked_name(text_of(value, "an output's 'name'"), "an output's name");
        return;
      }
      for_each_parameter(value, [&](std::string_view name, const Parameter& given) {
        set_parameter(output, name, given);
      });
    });
  }

  const std::string& body_;
  std::string_view binary_;  // What no input has taken yet.
  Parsers& parsers_;
  json::document document_;
  InferRequest request_;
};

}  // namespace

int64_t json_decoding_bytes(const HttpBody& body) {
  // For each byte of "0,": 4 in the index of either parser, and 4 in a tensor.
  constexpr int64_t kBytesPerJsonByte = 12;
  const int64_t all = std::ssize(body.bytes);
  return 2 * all + kBytesPerJsonByte * std::clamp<int64_t>(body.json_bytes.value_or(all), 0, all);
}

InferRequest decode_json_request(HttpBody body) {
  const int64_t json_bytes = body.json_bytes.value_or(std::ssize(body.bytes));
  if (json_bytes < 0 || json_bytes > std::ssize(body.bytes)) {
    refuse("Inference-Header-Content-Length is {}, but the body has {}", json_bytes,
           counted(std::ssize(body.bytes), "byte"));
  }
  body.bytes.reserve(body.bytes.size() + kJsonPaddingBytes);
  thread_local Parsers kept;
  Parsers own;
  try {
    return RequestReader(body.bytes, json_bytes,
                         std::cmp_greater(json_bytes, kKeptJsonBytes) ? own : kept)
        .read();
  } catch (const simdjson::simdjson_error& error) {
    refuse("the request is not valid JSON: {}", error.what());
  }
}

}  // namespace shardwright::server
