#include "shardwright/server/metadata_service.h"

#include <fmt/ranges.h>

#include "shardwright/server/protocol/inference.pb.h"

namespace shardwright::server {
namespace {

using inference::ModelConfigResponse;

const ServedModel& model_of(const ModelVersion& version) {
  if (version.model() == nullptr) refuse("this is a shard server; ask a front end about the model");
  return *version.model();
}

const char* platform_of(const ServedModel& model) {
  return model.is_package() ? "shardwright_package" : "shardwright_tables";
}

void describe(const Signature::Entry& entry, inference::ModelMetadataResponse::Tensor& tensor) {
  tensor.set_name(entry.name);
  tensor.set_datatype(datatype_of(entry.dtype).name);
  tensor.mutable_shape()->Add(entry.shape.begin(), entry.shape.end());
}

template <typename ConfigTensor>
ConfigTensor& describe(const Signature::Entry& entry, ConfigTensor& tensor) {
  ModelConfigResponse::DataType type = ModelConfigResponse::TYPE_INVALID;
  ModelConfigResponse::DataType_Parse(fmt::format("TYPE_{}", datatype_of(entry.dtype).name), &type);
  tensor.set_name(entry.name);
  tensor.set_data_type(type);
  tensor.mutable_dims()->Add(entry.shape.begin(), entry.shape.end());
  return tensor;
}

}  // namespace

std::shared_ptr<const ModelVersion> MetadataService::find(
    const inference::ModelRequest& model) const {
  require_model(sources_.options, model.name());
  std::shared_ptr<const ModelVersion> version = sources_.backend.serving();
  require_version(*version, model.version());
  return version;
}

std::shared_ptr<const ModelVersion> MetadataService::serving() const {
  try {
    return sources_.backend.serving();
  } catch (const Error&) {
    return nullptr;
  }
}

Status MetadataService::readiness(const inference::ModelRequest* model) const {
  try {
    model != nullptr ? find(*model) : sources_.backend.serving();
  } catch (const Error& error) {
    return status_of(error);
  }
  return is_draining_ ? Status{Code::kUnavailable, "the server is shutting down"} : Status{};
}

inference::ServerMetadataResponse MetadataService::server_metadata() const {
  inference::ServerMetadataResponse response;
  response.set_name("shardwright");
  response.set_version(sources_.options.program_version);
  for (const char* extension :
       {"binary_tensor_data", "model_configuration", "model_repository", "statistics"}) {
    response.add_extensions(extension);
  }
  return response;
}

inference::ModelMetadataResponse MetadataService::model_metadata(
    const inference::ModelRequest& model) const {
  const std::shared_ptr<const ModelVersion> version = find(model);
  const Signature& signature = model_of(*version).signature();
  inference::ModelMetadataResponse response;
  response.set_name(model.name());
  response.add_versions(std::to_string(version->number()));
  response.set_platform(platform_of(model_of(*version)));
  for (const Signature::Entry& input : signature.inputs()) describe(input, *response.add_inputs());
  for (const Signature::Entry& output : signature.outputs())
    describe(output, *response.add_outputs());
  if (!signature.keys().empty())
    (*response.mutable_properties())["keys"] = fmt::to_string(fmt::join(signature.keys(), ","));
  return response;
}

ModelConfigResponse MetadataService::model_config(const inference::ModelRequest& model) const {
  const std::shared_ptr<const ModelVersion> version = find(model);
  const Signature& signature = model_of(*version).signature();
  ModelConfigResponse response;
  ModelConfigResponse::Config& config = *response.mutable_config();
  config.set_name(model.name());
  config.set_platform(platform_of(model_of(*version)));
  for (const Signature::Entry& input : signature.inputs())
    describe(input, *config.add_input()).set_optional(input.is_optional);
  for (const Signature::Entry& output : signature.outputs()) describe(output, *config.add_output());
  return response;
}

inference::ModelStatisticsResponse MetadataService::model_statistics(
    const inference::ModelRequest& model) const {
  using Response = inference::ModelStatisticsResponse;
  const Metrics& metrics = sources_.metrics;
  Response response;
  Response::Model& stats = *response.add_model_stats();
  stats.set_name(sources_.options.name);
  stats.set_version(
      std::to_string((model.name().empty() ? sources_.backend.serving() : find(model))->number()));
  stats.set_inference_count(metrics.requests(Code::kOk));
  stats.set_execution_count(metrics.executions());
  const auto fill = [&](Response::Duration& duration, Stage stage) {
    const auto [count, nanoseconds] = metrics.total(stage);
    duration.set_count(count);
    duration.set_ns(duration.ns() + nanoseconds);
  };
  Response::Durations& times = *stats.mutable_inference_stats();
  fill(*times.mutable_success(), Stage::kTotal);
  fill(*times.mutable_queue(), Stage::kQueue);
  fill(*times.mutable_compute_input(), Stage::kDecode);
  fill(*times.mutable_compute_infer(), Stage::kLookup);
  fill(*times.mutable_compute_infer(), Stage::kDense);
  fill(*times.mutable_compute_output(), Stage::kEncode);
  for (size_t code = 1; code < enum_names(Code{}).size(); ++code) {
    times.mutable_fail()->set_count(times.fail().count() +
                                    metrics.requests(static_cast<Code>(code)));
  }
  return response;
}

inference::RepositoryIndexResponse MetadataService::repository_index(bool only_ready) const {
  std::map<int64_t, std::string> reasons = sources_.repository.rejected();
  for (const HeldVersion& held : sources_.repository.held())
    reasons.try_emplace(held.version->number(), "it is loaded, but not being served");
  const std::shared_ptr<const ModelVersion> ready = serving();
  inference::RepositoryIndexResponse response;
  for (const auto& [number, reason] : reasons) {
    const bool is_ready = ready && ready->number() == number;
    if (only_ready && !is_ready) continue;
    inference::RepositoryIndexResponse::Model& model = *response.add_models();
    model.set_name(sources_.options.name);
    model.set_version(std::to_string(number));
    model.set_state(is_ready ? "READY" : "UNAVAILABLE");
    if (!is_ready) model.set_reason(reason);
  }
  return response;
}

std::string MetadataService::metrics() const {
  Scrape scrape;
  scrape.add({"ready", "Whether the server is ready."}, readiness().code == Code::kOk);
  scrape.add({"queue_depth", "Requests that wait for a worker."}, sources_.inference.queued());
  scrape.add({"buffer_bytes", "Memory of the requests and responses that are under way."},
             sources_.buffers.used_bytes());
  if (const std::shared_ptr<const ModelVersion> version = serving()) {
    const prometheus::Labels model = {{"model", sources_.options.name}};
    scrape.add({"serving_version", "The version that requests get."}, version->number(), model);
    scrape.add({"serving_updates", "The update files of that version that requests see."},
               sources_.backend.serving_updates(), model);
  }
  sources_.repository.report(scrape);
  sources_.backend.report(scrape);
  return sources_.metrics.format(scrape);
}

}  // namespace shardwright::server
