// All that clients may ask apart from inference: health, metadata, config, statistics and metrics.

#pragma once

#include <atomic>
#include <string>

#include "shardwright/server/inference_service.h"

namespace inference {
class ModelConfigResponse;
class ModelMetadataResponse;
class ModelRequest;
class ModelStatisticsResponse;
class RepositoryIndexResponse;
class ServerMetadataResponse;
}  // namespace inference

namespace shardwright::server {

// Any thread may call. Its arguments must outlive it.
class MetadataService {
 public:
  struct Sources {
    const ServerOptions& options;
    const Repository& repository;
    const Backend& backend;
    const InferenceService& inference;
    const Metrics& metrics;
    const BufferBudget& buffers;
  };

  explicit MetadataService(const Sources& sources) : sources_(sources) {}

  // From now on the server is not ready, though it goes on answering.
  void start_draining() { is_draining_ = true; }
  bool is_draining() const { return is_draining_; }

  // Why the server, or else that model, is not ready. Code::kOk if it is.
  Status readiness(const inference::ModelRequest* model = nullptr) const;

  inference::ServerMetadataResponse server_metadata() const;
  inference::ModelMetadataResponse model_metadata(const inference::ModelRequest& model) const;
  inference::ModelConfigResponse model_config(const inference::ModelRequest& model) const;
  // An empty name is any model.
  inference::ModelStatisticsResponse model_statistics(const inference::ModelRequest& model) const;
  inference::RepositoryIndexResponse repository_index(bool only_ready) const;

  std::string metrics() const;

 private:
  std::shared_ptr<const ModelVersion> find(const inference::ModelRequest& model) const;
  // Null if there is none.
  std::shared_ptr<const ModelVersion> serving() const;

  const Sources sources_;
  std::atomic<bool> is_draining_ = false;
};

}  // namespace shardwright::server
