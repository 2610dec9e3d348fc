// Batches, and the engine that looks them up.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <cstdint>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "shardwright/core/batch_shape.h"
#include "shardwright/formats/batch_file.h"
#include "shardwright/inference/shard.h"
#include "shardwright/python/native/arrays.h"
#include "shardwright/python/native/bindings.h"
#include "shardwright/python/native/python_transport.h"
#include "shardwright/python/native/python_weights.h"
#include "shardwright/quant/cuda/gpu.h"
#include "shardwright/sharding/sharded_model.h"

namespace shardwright::python {
namespace {

using Path = std::filesystem::path;

// Samples, and each key's name, bags and ids.
auto measure(const Batch& batch) {
  const BatchShape shape = measure_batch(batch);
  require_samples(batch, shape);
  std::vector<std::tuple<std::string, int64_t, int64_t>> keys;
  keys.reserve(shape.keys.size());
  for (const KeyRange& key : shape.keys)
    keys.emplace_back(batch.keys[keys.size()], key.bags, key.ids);
  return std::tuple(shape.samples, std::move(keys));
}

RuntimeOptions runtime_from(const std::string& text, const ProcessGroup* group) {
  const JsonValue json = parse_json(text, "options");
  RuntimeOptions runtime{.bad_ids = json.at("bad_ids").as_enum<BadIds>(),
                         .executor = make_thread_pool(json.at("threads").as_int(0)),
                         .load_progress = check_signals};
  if (group != nullptr) runtime.group.communicator = group->communicator;
  if (const auto rank = json.find("source_rank")) runtime.group.source_rank = rank->as_int(0);
  if (const auto gpus = json.find("gpus")) {
    runtime.gpu.indices = gpus->as_list([](const JsonValue& index) { return index.as_int(0); });
  }
  return with_checkpoint_reader(std::move(runtime));
}

class Engine {
 public:
  static Engine from_weights(const std::string& config_json, const std::string& plan_json,
                             nb::handle weights, const RuntimeOptions& runtime) {
    const PythonWeights source(weights);
    const nb::gil_scoped_release released;
    return load(config_json, plan_json, source, runtime);
  }

  static Engine from_file(const std::string& config_json, const std::string& plan_json,
                          const Path& checkpoint, const RuntimeOptions& runtime) {
    return load(config_json, plan_json, SafetensorsFile(checkpoint), runtime);
  }

  // The same weights, with the outputs of one module: a matrix, or one for each sequence.
  Engine select(const std::string& module_path, const std::string& dtype) const {
    OutputSpec spec{.dtype = parse_enum<ScalarType>(dtype)};
    for (const ModelOutput& output : model_->layout().outputs) {
      if (model_->model().modules[output.module].path != module_path) continue;
      if (spec.groups.empty() || output.is_sequence) spec.groups.emplace_back();
      spec.groups.back().outputs.push_back(output.full_name);
      // As in TorchRec, a sequence has a row for each id that was given, in a variable batch too.
      spec.expand = !output.is_sequence;
    }
    return Engine(model_->select(spec));
  }

  void sit_out() const { model_->sit_out(); }
  void stop() const { model_->stop(); }

  // Where a batch on the host gets its outputs. None on the CPU.
  std::optional<int> gpu() const {
    const DeviceId device = model_->output_device({});
    return device.type == DeviceType::kCpu ? std::nullopt : std::optional(device.index);
  }

  // `stream` is a cudaStream_t.
  nb::tuple forward(const Batch& batch, uintptr_t stream) const {
    const Outputs outputs = [&] {
      const nb::gil_scoped_release released;
      return model_->forward(batch, {.stream = std::bit_cast<void*>(stream)});
    }();
    nb::list values;
    nb::list lengths;
    for (const OutputTensor& matrix : outputs.matrices) {
      values.append(to_capsule(matrix.values));
      if (matrix.lengths) lengths.append(to_capsule(*matrix.lengths));
    }
    return nb::make_tuple(values, lengths, outputs.skipped_ids);
  }

  // Each one's name and width.
  auto outputs() const {
    std::vector<std::tuple<std::string, int64_t>> result;
    const OutputLayout& layout = model_->layout();
    for (const OutputMatrix& matrix : layout.matrices) {
      for (const OutputSlot& slot : matrix.slots) {
        result.emplace_back(layout.outputs[slot.output].name, layout.outputs[slot.output].dim);
      }
    }
    return result;
  }

  const ShardedModel& model() const { return *model_; }

 private:
  explicit Engine(ShardedModel model) : model_(new ShardedModel(std::move(model)), destroy) {}

  static Engine load(const std::string& config_json, const std::string& plan_json,
                     const WeightSource& source, const RuntimeOptions& runtime) {
    const Config config = config_from(config_json);
    return Engine(
        ShardedModel::load(config.model, config.topology, plan_from(plan_json), source, runtime));
  }

  // In a group the model waits for a thread of its own, whose transport needs the GIL.
  static void destroy(const ShardedModel* model) {
    const nb::gil_scoped_acquire held;
    const nb::gil_scoped_release released;
    delete model;
  }

  std::shared_ptr<const ShardedModel> model_;
};

}  // namespace

void bind_engine(nb::module_& module) {
  using namespace nb::literals;  // NOLINT(google-build-using-namespace)
  using MaybeArray = std::optional<Array>;
  nb::class_<Batch>(module, "Batch")
      .def(
          "__init__",
          [](Batch* self, std::vector<std::string> keys, Array values, MaybeArray lengths,
             MaybeArray offsets, MaybeArray weights, std::vector<int64_t> stride_per_key,
             MaybeArray inverse_indices) {
            new (self) Batch(to_batch({std::move(keys), std::move(values), std::move(lengths),
                                       std::move(offsets), std::move(weights),
                                       std::move(stride_per_key), std::move(inverse_indices)}));
          },
          "keys"_a, "values"_a, "lengths"_a.none(), "offsets"_a.none(), "weights"_a.none(),
          "stride_per_key"_a, "inverse_indices"_a.none())
      .def_static(
          "read", [](const Path& path) { return read_batch(path); }, WithoutGil())
      .def(
          "write", [](const Batch& batch, const Path& path) { write_batch(path, batch); },
          WithoutGil())
      .def("measure", measure, WithoutGil());

  nb::class_<RuntimeOptions>(module, "Runtime")
      .def(
          "__init__",
          [](RuntimeOptions* self, const std::string& text, const ProcessGroup* group) {
            new (self) RuntimeOptions(runtime_from(text, group));
          },
          "options"_a, "group"_a.none());

  module.def("gpu_count", cuda::gpu_count, WithoutGil());
  nb::class_<Engine>(module, "Engine")
      .def_static("from_weights", Engine::from_weights)
      .def_static("from_file", Engine::from_file, WithoutGil())
      .def("select", &Engine::select, WithoutGil())
      .def("sit_out", &Engine::sit_out, WithoutGil())
      .def("stop", &Engine::stop, WithoutGil())
      .def("gpu", &Engine::gpu)
      .def("forward", &Engine::forward)
      .def("outputs", &Engine::outputs)
      .def(
          "live", [](const Engine& engine) { return &engine.model(); },
          nb::rv_policy::reference_internal);
}

}  // namespace shardwright::python
