#include "shardwright/server/http_routes.h"

#include <charconv>
#include <ranges>

#include "shardwright/formats/json.h"
#include "shardwright/formats/json_writer.h"
#include "shardwright/server/protocol/inference.pb.h"
#include "shardwright/server/protocol/protobuf_codec.h"

namespace shardwright::server {
namespace {

constexpr std::string_view kInferPattern = "POST /v2/models/{}/infer";
// Of every request but inference.
constexpr int64_t kMaxSmallBodyBytes = 4096;

struct HttpRoute {
  // "/v2/models/{}" stands for the part that names the model and perhaps its version.
  std::string pattern;
  inference::ModelRequest model;
};

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = text[i];
    if (byte == '%') {
      const std::string_view digits = text.substr(i + 1, 2);
      if (digits.size() != 2 ||
          std::from_chars(digits.begin(), digits.end(), byte, 16).ptr != digits.end()) {
        refuse("the path has a '%' without two hexadecimal digits");
      }
      i += 2;
    }
    decoded += static_cast<char>(byte);
  }
  return decoded;
}

HttpRoute parse_route(const HttpHead& head) {
  std::string_view path = std::string_view(head.target).substr(0, head.target.find('?'));
  if (path.ends_with('/')) path.remove_suffix(1);
  HttpRoute route{head.method == "HEAD" ? "GET " : head.method + " "};
  const auto take_after = [&](std::string_view prefix) {
    path.remove_prefix(prefix.size());
    const std::string_view part = path.substr(0, path.find('/'));
    path.remove_prefix(part.size());
    return percent_decoded(part);
  };
  if (path.starts_with("/v2/models/") && path != "/v2/models/stats") {
    route.model.set_name(take_after("/v2/models/"));
    if (path.starts_with("/versions/")) route.model.set_version(take_after("/versions/"));
    route.pattern += "/v2/models/{}";
  }
  route.pattern += path;
  return route;
}

int http_status(Code code) {
  constexpr std::array<int, enum_names(Code{}).size()> kStatus = {200, 400, 413, 401, 404, 501,
                                                                  503, 503, 503, 503, 500};
  return kStatus[static_cast<size_t>(code)];
}

HttpResponse error_response(const Status& status) {
  return {http_status(status.code),
          {JsonWriter()
               .begin_object(JsonLayout::kOneLine)
               .field("error", status.message)
               .end()
               .finish()}};
}

HttpResponse readiness_response(const Status& status) {
  return status.code == Code::kOk ? HttpResponse{200, {R"({"ready": true})"}}
                                  : error_response(status);
}

HttpResponse json_response(const google::protobuf::Message& message) {
  return {200, {format_message(message)}};
}

HttpResponse index_response(const MetadataService& metadata, const std::string& body) {
  const std::optional<JsonValue> ready =
      body.empty() ? std::nullopt : parse_json(body, "the request").find("ready");
  const inference::RepositoryIndexResponse index =
      metadata.repository_index(ready && ready->as_bool());
  std::string list;
  for (const auto& model : index.models())
    list += (list.empty() ? "" : ", ") + format_message(model);
  return {200, {"[" + list + "]"}};
}

HttpResponse answer(const MetadataService& metadata, const HttpHead& head, const HttpRoute& route,
                    const std::string& body) {
  const auto& [pattern, model] = route;
  if (pattern == "GET /v2/health/live") return {200, {R"({"live": true})"}};
  if (pattern == "GET /v2/health/ready") return readiness_response(metadata.readiness());
  if (pattern == "GET /v2/models/{}/ready") return readiness_response(metadata.readiness(&model));
  if (pattern == "GET /v2") return json_response(metadata.server_metadata());
  if (pattern == "GET /v2/models/{}") return json_response(metadata.model_metadata(model));
  if (pattern == "GET /v2/models/{}/config")
    return json_response(metadata.model_config(model).config());
  if (pattern == "GET /v2/models/{}/stats" || pattern == "GET /v2/models/stats")
    return json_response(metadata.model_statistics(model));
  if (pattern == "POST /v2/repository/index") return index_response(metadata, body);
  if (pattern == "GET /metrics")
    return {200, {metadata.metrics()}, "text/plain; version=0.0.4; charset=utf-8"};
  if (pattern.starts_with("POST /v2/repository/models/"))
    reject(Code::kUnimplemented, "versions change only through their files");
  reject(Code::kNotFound, "there is no route {}", in_quotes(head.method + " " + head.target));
}

std::optional<int64_t> json_bytes_of(const HttpHead& head) {
  if (!head.inference_header_length) return std::nullopt;
  const std::string_view text = *head.inference_header_length;
  int64_t bytes = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), bytes);
  if (error != std::errc() || end != text.end())
    refuse("Inference-Header-Content-Length is {}, but must be a number", in_quotes(text));
  return bytes;
}

class HttpExchange final : public Exchange {
 public:
  HttpExchange(inference::ModelRequest model, HttpBody body, Reservation held,
               HttpHandler::Reply reply)
      : Exchange(Protocol::kHttp, std::move(held)),
        model_(std::move(model)),
        body_(std::move(body)),
        reply_(std::move(reply)) {}

  InferRequest decode() override {
    memory.resize(json_decoding_bytes(body_));
    InferRequest request = decode_json_request(std::move(body_));
    request.model = model_.name();
    request.version = model_.version();
    return request;
  }

  int64_t encode(const InferRequest& request, const InferResponse& response) override {
    memory.grow(json_encoding_bytes(request, response));
    body_ = encode_json_response(request, response);
    return std::ssize(body_.bytes);
  }

  void send() override {
    const char* const type = body_.json_bytes ? "application/octet-stream" : "application/json";
    reply_({200, std::move(body_), type, std::move(memory)});
  }

  void refuse(const Status& status) override { reply_(error_response(status)); }

 private:
  const inference::ModelRequest model_;
  HttpBody body_;
  HttpHandler::Reply reply_;
};

}  // namespace

int64_t HttpRoutes::admit(const HttpHead& head) {
  const std::string pattern = parse_route(head).pattern;
  if (services_.credentials.authenticates() && !pattern.starts_with("GET /v2/health/")) {
    if (!services_.credentials.client_ca.empty() && !head.has_client_certificate) {
      reject(Code::kUnauthenticated, "the server needs a client certificate");
    }
    services_.credentials.authorize(head.authorization);
  }
  if (!head.content_encoding.empty() && head.content_encoding != "identity") {
    shardwright::refuse("Content-Encoding is {}, but the server takes no compressed body",
                        in_quotes(head.content_encoding));
  }
  return pattern == kInferPattern ? services_.options.limits.request_bytes : kMaxSmallBodyBytes;
}

void HttpRoutes::handle(const HttpHead& head, std::string body, Reservation memory, Reply reply) {
  HttpRoute route;
  std::optional<int64_t> json_bytes;
  try {
    route = parse_route(head);
    if (route.pattern != kInferPattern) return reply(answer(services_.metadata, head, route, body));
    require_model(services_.options, route.model.name());
    json_bytes = json_bytes_of(head);
  } catch (const std::exception& error) {
    return reply(error_response(status_of(error)));
  }
  services_.inference.infer(std::make_unique<HttpExchange>(std::move(route.model),
                                                           HttpBody{std::move(body), json_bytes},
                                                           std::move(memory), std::move(reply)));
}

HttpResponse HttpRoutes::refuse(const Status& status) {
  services_.metrics.count_request(Protocol::kHttp, status.code);
  return error_response(status);
}

}  // namespace shardwright::server
