#include "shardwright/server/protocol/protobuf_codec.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include "shardwright/core/text.h"
#include "shardwright/formats/json_writer.h"
#include "shardwright/server/protocol/inference.pb.h"

namespace shardwright::server {
namespace {

namespace pb = google::protobuf;
using Wire = pb::internal::WireFormatLite;

struct MessageSize {
  int64_t fields = 0;
  int64_t packed_bytes = 0;
};

// Returns false if the bytes are no message. No message type contains itself, which bounds the
// depth.
bool measure_fields(pb::io::CodedInputStream& input, const pb::Descriptor& type,
                    MessageSize& size) {
  while (const uint32_t tag = input.ReadTag()) {
    if (++size.fields > kMaxProtobufFields) {
      reject(Code::kTooLarge, "the message has more than {} fields; send arrays packed or raw",
             kMaxProtobufFields);
    }
    if (Wire::GetTagWireType(tag) == Wire::WIRETYPE_START_GROUP) return false;
    const pb::FieldDescriptor* const field = type.FindFieldByNumber(Wire::GetTagFieldNumber(tag));
    if (field == nullptr || field->message_type() == nullptr ||
        Wire::GetTagWireType(tag) != Wire::WIRETYPE_LENGTH_DELIMITED) {
      const int begin = input.CurrentPosition();
      if (!Wire::SkipField(&input, tag)) return false;
      if (field != nullptr && field->is_packable())
        size.packed_bytes += input.CurrentPosition() - begin;
      continue;
    }
    const pb::io::CodedInputStream::Limit outer = input.ReadLengthAndPushLimit();
    if (!measure_fields(input, *field->message_type(), size)) return false;
    input.PopLimit(outer);
  }
  return true;
}

[[noreturn]] void refuse_message(const pb::Descriptor& type) {
  refuse("the message is not a valid {}", type.full_name());
}

MessageSize measure(std::string_view bytes, const pb::Descriptor& type) {
  pb::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                                 static_cast<int>(bytes.size()));
  MessageSize size;
  if (!measure_fields(input, type, size)) refuse_message(type);
  return size;
}

Parameter to_parameter(const inference::Parameter& given) {
  if (given.has_bool_param()) return given.bool_param();
  if (given.has_int64_param()) return given.int64_param();
  if (given.has_uint64_param())
    return static_cast<int64_t>(std::min<uint64_t>(given.uint64_param(), INT64_MAX));
  if (given.has_double_param()) return given.double_param();
  return std::string_view(given.string_param());
}

template <typename Wide, typename Values>
DenseTensor from_values(InputBuilder input, const Values& values, std::string_view field) {
  if (values.size() != input.elements()) {
    input.refuse_count(fmt::format("{} in {}", counted(values.size(), "element"), field));
  }
  input.allocate();
  for (int i = 0; i < values.size(); ++i) {
    if (!input.set(i, Wide{values[i]})) input.refuse_element(i, fmt::to_string(values[i]));
  }
  return std::move(input).finish();
}

DenseTensor from_contents(InputBuilder input, const inference::Tensor::Contents& contents) {
  const auto [name, dtype, kind, bytes] = input.datatype();
  switch (kind) {
    case Datatype::Kind::kBool:
      return from_values<uint64_t>(std::move(input), contents.bool_contents(), "bool_contents");
    case Datatype::Kind::kUnsigned:
      return bytes == 8 ? from_values<uint64_t>(std::move(input), contents.uint64_contents(),
                                                "uint64_contents")
                        : from_values<uint64_t>(std::move(input), contents.uint_contents(),
                                                "uint_contents");
    case Datatype::Kind::kSigned:
      return bytes == 8
                 ? from_values<int64_t>(std::move(input), contents.int64_contents(),
                                        "int64_contents")
                 : from_values<int64_t>(std::move(input), contents.int_contents(), "int_contents");
    case Datatype::Kind::kFloat:
      break;
  }
  if (bytes == 2) input.refuse_as(fmt::format("{} travels only in raw_input_contents", name));
  return bytes == 8
             ? from_values<double>(std::move(input), contents.fp64_contents(), "fp64_contents")
             : from_values<double>(std::move(input), contents.fp32_contents(), "fp32_contents");
}

void write_message(const pb::Message& message, JsonWriter& json);

// `index` is -1 for a field that is not repeated.
void write_value(const pb::Message& message, const pb::FieldDescriptor* field, int index,
                 JsonWriter& json) {
  const pb::Reflection& of = *message.GetReflection();
  const bool is_one = index < 0;
  switch (field->cpp_type()) {
    case pb::FieldDescriptor::CPPTYPE_MESSAGE:
      write_message(
          is_one ? of.GetMessage(message, field) : of.GetRepeatedMessage(message, field, index),
          json);
      break;
    case pb::FieldDescriptor::CPPTYPE_STRING:
      json.value(is_one ? of.GetString(message, field)
                        : of.GetRepeatedString(message, field, index));
      break;
    case pb::FieldDescriptor::CPPTYPE_INT64:
      json.value(is_one ? of.GetInt64(message, field) : of.GetRepeatedInt64(message, field, index));
      break;
    case pb::FieldDescriptor::CPPTYPE_INT32:
      json.value(of.GetInt32(message, field));
      break;
    case pb::FieldDescriptor::CPPTYPE_UINT64:
      json.value(of.GetUInt64(message, field));
      break;
    case pb::FieldDescriptor::CPPTYPE_BOOL:
      json.value(of.GetBool(message, field));
      break;
    case pb::FieldDescriptor::CPPTYPE_ENUM:
      json.value(of.GetEnum(message, field)->name());
      break;
    default:
      fail(ErrorKind::kInternal, "field {} has no form in JSON", field->name());
  }
}

void write_message(const pb::Message& message, JsonWriter& json) {
  const pb::Reflection& of = *message.GetReflection();
  json.begin_object(JsonLayout::kOneLine);
  for (int f = 0; f < message.GetDescriptor()->field_count(); ++f) {
    const pb::FieldDescriptor* const field = message.GetDescriptor()->field(f);
    json.key(field->name());
    if (!field->is_repeated()) {
      write_value(message, field, -1, json);
      continue;
    }
    field->is_map() ? json.begin_object() : json.begin_array();
    for (int i = 0; i < of.FieldSize(message, field); ++i) {
      if (!field->is_map()) {
        write_value(message, field, i, json);
        continue;
      }
      const pb::Message& entry = of.GetRepeatedMessage(message, field, i);
      json.key(entry.GetReflection()->GetString(entry, field->message_type()->map_key()));
      write_value(entry, field->message_type()->map_value(), -1, json);
    }
    json.end();
  }
  json.end();
}

}  // namespace

void parse_message(std::string_view bytes, pb::Message& message) {
  measure(bytes, *message.GetDescriptor());
  if (!message.ParseFromString(bytes)) refuse_message(*message.GetDescriptor());
}

int64_t protobuf_decoding_bytes(std::string_view bytes) {
  // A packed byte can become 8, in an array that grows by doubling, and 8 more in a tensor.
  const auto [fields, packed_bytes] = measure(bytes, *inference::ModelInferRequest::descriptor());
  return 3 * std::ssize(bytes) + 256 * fields + 24 * packed_bytes;
}

int64_t protobuf_encoding_bytes(const InferResponse& response) {
  int64_t bytes = 0;
  for (const DenseTensor& output : response.outputs) bytes += 2 * output.size_bytes;
  return bytes;
}

InferRequest decode_protobuf_request(std::string_view bytes) {
  inference::ModelInferRequest message;
  parse_message(bytes, message);
  check_tensor_count(std::max(message.inputs_size(), message.outputs_size()));
  InferRequest request{checked_name(message.model_name(), "model_name"),
                       checked_name(message.model_version(), "model_version"),
                       checked_name(message.id(), "id")};
  for (const auto& [name, value] : message.parameters())
    set_parameter(request, name, to_parameter(value));
  const int raw = message.raw_input_contents_size();
  if (raw != 0 && raw != message.inputs_size()) {
    refuse("the request has {}, but {} raw_input_contents", counted(message.inputs_size(), "input"),
           raw);
  }
  for (int i = 0; i < message.inputs_size(); ++i) {
    const inference::Tensor& tensor = message.inputs(i);
    InputBuilder input(tensor.name(), tensor.datatype(),
                       {tensor.shape().data(), static_cast<size_t>(tensor.shape_size())});
    if (raw != 0 && tensor.contents().ByteSizeLong() != 0)
      input.refuse_as("it has contents, and raw_input_contents too");
    request.inputs.push_back(raw != 0 ? std::move(input).from_bytes(message.raw_input_contents(i))
                                      : from_contents(std::move(input), tensor.contents()));
  }
  for (const auto& wanted : message.outputs()) {
    RequestedOutput& output =
        request.outputs.emplace_back(checked_name(wanted.name(), "an output's name"));
    for (const auto& [name, value] : wanted.parameters())
      set_parameter(output, name, to_parameter(value));
  }
  check_names(request);
  return request;
}

std::string encode_protobuf_response(const InferRequest& request, const InferResponse& response) {
  inference::ModelInferResponse message;
  message.set_model_name(request.model);
  message.set_model_version(response.version);
  message.set_id(request.id);
  for (const DenseTensor& output : response.outputs) {
    inference::Tensor& tensor = *message.add_outputs();
    tensor.set_name(output.name);
    tensor.set_datatype(datatype_of(output.dtype).name);
    tensor.mutable_shape()->Add(output.shape.begin(), output.shape.end());
    message.add_raw_output_contents(output.data, output.size_bytes);
  }
  std::string bytes;
  if (!message.SerializeToString(&bytes))
    reject(Code::kTooLarge, "the outputs exceed gRPC's limit of 2 GiB");
  return bytes;
}

std::string format_message(const pb::Message& message) {
  JsonWriter json;
  write_message(message, json);
  return json.finish();
}

}  // namespace shardwright::server
