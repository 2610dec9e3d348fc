// Batches, and the engine that looks them up.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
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
#include "shardwright/core/interrupt.h"
#include "shardwright/formats/batch_file.h"
#include "shardwright/inference/module_outputs.h"
#include "shardwright/inference/shard.h"
#include "shardwright/python/native/arrays.h"
#include "shardwright/python/native/bindings.h"
#include "shardwright/python/native/python_calls.h"
#include "shardwright/python/native/python_transport.h"
#include "shardwright/python/native/python_weights.h"
#include "shardwright/quant/cuda/gpu.h"
#include "shardwright/quant/cuda/tuning.h"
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
                         .executor = make_thread_pool(json.at("threads").as_int(0))};
  if (group != nullptr) runtime.group.communicator = group->communicator;
  if (const auto rank = json.find("source_rank")) runtime.group.source_rank = rank->as_int(0);
  if (const auto gpus = json.find("gpus")) {
    runtime.gpu.indices = gpus->as_list([](const JsonValue& index) { return index.as_int(0); });
  }
  runtime.gpu.defer_errors = json.at("defer_errors").as_bool();
  if (const auto mmap = json.find("mmap")) runtime.files.mmap = mmap->as_bool();
  if (const auto reader = json.find("disk_reader"))
    runtime.files.disk_reader = reader->as_enum<DiskReader>();
  if (const auto timeout = json.find("read_timeout_ms"))
    runtime.files.read_timeout = std::chrono::milliseconds(timeout->as_int64());
  return with_checkpoint_reader(std::move(runtime));
}

// The matrices, the sequences' lengths, and the number of skipped ids.
template <typename Convert>
nb::tuple list_outputs(const Outputs& outputs, const Convert& convert) {
  nb::list values;
  nb::list lengths;
  for (const OutputTensor& matrix : outputs.matrices) {
    values.append(convert(matrix.values));
    if (matrix.lengths) lengths.append(convert(*matrix.lengths));
  }
  return nb::make_tuple(values, lengths, outputs.skipped_ids);
}

class Engine {
 public:
  static Engine from_weights(const std::string& config_json, const std::string& plan_json,
                             nb::handle weights, const RuntimeOptions& runtime) {
    const PythonWeights source(weights);
    const ReleasedGil released;
    return load(config_json, plan_json, source, runtime);
  }

  static Engine from_file(const std::string& config_json, const std::string& plan_json,
                          const Path& checkpoint, const RuntimeOptions& runtime) {
    return load(config_json, plan_json, SafetensorsFile(checkpoint), runtime);
  }

  Engine select(const std::string& module_path, const std::string& dtype) const {
    return Engine(model_->select(
        module_outputs(model_->model(), module_path, parse_enum<ScalarType>(dtype).value())));
  }

  void sit_out() const { model_->sit_out(); }
  void stop() const { model_->stop(); }

  // Where a batch on the host gets its outputs. None on the CPU.
  std::optional<int> gpu() const {
    const DeviceId device = model_->output_device({});
    return device.type == DeviceType::kCpu ? std::nullopt : std::optional(device.index);
  }

  // The outputs are DLPack capsules on the host, wherever they were looked up.
  nb::tuple forward(const Batch& batch) const {
    const Outputs outputs = [&] {
      const ReleasedGil released;
      return to_host(model_->forward(batch));
    }();
    return list_outputs(outputs, to_capsule);
  }

  // `stream` is a cudaStream_t. The outputs are matrices from allocate(dtype, rows, columns), so
  // that PyTorch's allocator knows which streams use them.
  nb::tuple forward_on_gpu(const Batch& batch, uintptr_t stream, nb::handle allocate) const {
    std::vector<nb::object> made;
    const Outputs outputs = [&] {
      const ReleasedGil released;
      const DeviceId device = model_->output_device(batch);
      const auto make = [&](ScalarType type, int64_t rows, int64_t columns) {
        const nb::gil_scoped_acquire gil;
        try {
          made.push_back(allocate(name_of(type), rows, columns));
        } catch (const nb::python_error& error) {
          rethrow_as_error(error);
        }
        const auto address = nb::cast<uintptr_t>(made.back().attr("data_ptr")());
        Tensor tensor{
            MutableTensorView::matrix(std::bit_cast<std::byte*>(address), type, rows, columns)};
        tensor.view.device = device;
        return tensor;
      };
      return model_->forward(batch, {std::bit_cast<void*>(stream), make});
    }();
    // A call in a group may have started over, and so have made its outputs more than once.
    auto next = made.end();
    for (const OutputTensor& matrix : outputs.matrices) next -= matrix.lengths ? 2 : 1;
    return list_outputs(outputs, [&](const Tensor& /*tensor*/) { return *next++; });
  }

  int64_t check_deferred() const { return model_->check_deferred(); }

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
                     const WeightSource& source, RuntimeOptions runtime) {
    const Config config = config_from(config_json);
    // The model keeps its options, and so outlives the interrupt.
    const auto check = std::make_shared<const ProgressCallback>(until_interrupted());
    runtime.load_progress = [weak = std::weak_ptr(check)](int64_t done, int64_t total) {
      if (const auto alive = weak.lock(); alive && *alive) (*alive)(done, total);
    };
    return Engine(
        ShardedModel::load(config.model, config.topology, plan_from(plan_json), source, runtime));
  }

  // In a group the model waits for a thread of its own, whose transport needs the GIL.
  static void destroy(const ShardedModel* model) {
    const nb::gil_scoped_acquire held;
    const ReleasedGil released;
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
  module.def("set_gpu_tuning",
             [](std::string_view text) { cuda::set_tuning(cuda::parse_tuning(text)); });
  module.def(
      "gpu_peak_bytes_per_second",
      [](int gpu) { return cuda::open_gpu(gpu).peak_bytes_per_second(); }, WithoutGil());
  nb::class_<Engine>(module, "Engine")
      .def_static("from_weights", Engine::from_weights)
      .def_static("from_file", Engine::from_file, WithoutGil())
      .def("select", &Engine::select, WithoutGil())
      .def("sit_out", &Engine::sit_out, WithoutGil())
      .def("stop", &Engine::stop, WithoutGil())
      .def("gpu", &Engine::gpu)
      .def("forward", &Engine::forward)
      .def("forward_on_gpu", &Engine::forward_on_gpu)
      .def("check_deferred", &Engine::check_deferred, WithoutGil())
      .def("outputs", &Engine::outputs)
      .def(
          "live", [](const Engine& engine) { return &engine.model(); },
          nb::rv_policy::reference_internal);
}

}  // namespace shardwright::python
