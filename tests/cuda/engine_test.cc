// With all ranks in one process, GPUs give the unsharded answer.

#include <cmath>
#include <cstring>
#include <thread>

#include "shardwright/cli/program.h"
#include "shardwright/formats/topology_json.h"
#include "shardwright/inference/memory_weights.h"
#include "shardwright/inference/random_batch.h"
#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/tests/cuda/gpu_test.h"
#include "shardwright/tests/cuda/tunings.h"
#include "shardwright/tests/support/config_case.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/random_problem.h"

namespace shardwright {
namespace {

std::shared_ptr<cuda::Stream> stream_of_rank(int rank) {
  return cuda::open_gpu(rank % cuda::gpu_count()).new_stream();
}

class CaseOnGpus : public GpuTest, public testing::WithParamInterface<std::string> {};

TEST_P(CaseOnGpus, HasItsOutcome) {
  for (const bool ids_start_on_gpu : {false, true}) {
    SCOPED_TRACE(ids_start_on_gpu ? "ids on the last rank's GPU" : "ids on the host");
    expect_outcome_of_case(GetParam(), [&](ConfigCase& one) {
      // The case's memory is for rows as a CPU packs them, so the plan is made for that.
      const ShardingPlan plan = choose_plan(one.model, one.options);
      one.options.topology.memory_bytes.clear();
      const ShardedModel model =
          shard_quant_model(one.model, *one.weights, on_gpus(plan, one.options)).model;
      const auto stream = stream_of_rank(ids_start_on_gpu ? plan.world_size - 1 : 0);
      const Outputs outputs = model.select(one.spec).forward(
          ids_start_on_gpu ? to_gpu(one.batch, *stream) : one.batch, {stream->handle()});
      expect_unsharded_on_gpu(one.model, *one.weights, one.batch, plan, outputs, stream->handle());
      return outputs.skipped_ids;
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Configs, CaseOnGpus, testing::ValuesIn(case_names()),
                         [](const auto& test) { return test.param; });

// A random model and plan. Half are planned for so small a batch that most run in pieces.
struct Problem {
  explicit Problem(int seed) : random(seed), model(draw_model(random)), weights(model, seed) {
    if (random.chance(0.5)) model.batch_size = 10;
    plan = draw_plan(model, static_cast<int>(random.between(1, 5)), random);
    ShardOptions options = on_gpus(plan);
    options.runtime.gpu.defer_errors = random.chance(0.5);
    sharded = shard_quant_model(model, weights, options).model.select(draw_outputs(model, random));
    stream = stream_of_rank(static_cast<int>(random.between(0, plan.world_size - 1)));
  }

  // The ids go to the stream's GPU, and so may the rest.
  Batch place(Batch batch) {
    if (random.chance(0.7)) return to_gpu(batch, *stream);
    batch.values = to_gpu(batch.values, batch, *stream);
    return batch;
  }

  Random random;
  Model model;
  RandomWeights weights;
  ShardingPlan plan;
  std::optional<ShardedModel> sharded;
  std::shared_ptr<cuda::Stream> stream;
};

template <typename Property>
void for_problems(int first_seed, int count, const Property& property) {
  for (int seed = first_seed; seed < first_seed + count && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    // The batches are small, so by default most kernels would never be chosen.
    const std::vector<cuda::Tuning> forced = cuda::every_lookup_kernel();
    const cuda::WithTuning with(seed % 2 == 0 ? cuda::tuning() : forced[seed / 2 % forced.size()]);
    Problem problem(seed);
    property(problem);
  }
}

using OnGpus = GpuTest;

TEST_F(OnGpus, NoPlanChangesTheAnswer) {
  for_problems(0, 120, [](Problem& p) {
    // Both calls are queued before either is read.
    const std::vector<Batch> batches = {draw_batch(p.model, p.random),
                                        draw_batch(p.model, p.random)};
    std::vector<Outputs> outputs;
    outputs.reserve(batches.size());
    for (const Batch& batch : batches) {
      outputs.push_back(p.sharded->forward(p.place(batch), {p.stream->handle()}));
    }
    for (size_t i = 0; i < batches.size(); ++i) {
      expect_unsharded_on_gpu(p.model, p.weights, batches[i], p.plan, outputs[i],
                              p.stream->handle());
    }
    EXPECT_EQ(p.sharded->check_deferred(), 0);
  });
}

TEST_F(OnGpus, ACallersBufferGetsTheSameValuesAndNothingElse) {
  for_problems(1000, 40, [](Problem& p) {
    const GpuCall call{p.stream->handle()};
    const Batch batch = p.place(draw_batch(p.model, p.random));
    const Outputs expected = to_host(p.sharded->forward(batch, call), call.stream);
    const std::vector<int64_t> rows = p.sharded->output_rows(batch, call);
    std::vector<Tensor> buffers;
    std::vector<MutableTensorView> slices;
    for (size_t m = 0; m < rows.size(); ++m) {
      const int64_t columns = p.sharded->layout().matrices[m].columns;
      const Tensor blank = Tensor::matrix(p.sharded->layout().dtype, rows[m], columns + 3);
      std::memset(blank.view.data, 0xff, blank.view.size_bytes());
      Tensor& buffer = buffers.emplace_back(cuda::copy_to_gpu(blank.view, *p.stream));
      if (p.random.chance(0.3)) buffer.view.strides = {1, rows[m]};
      slices.push_back(buffer.view.slice_columns(1, columns));
    }
    p.sharded->forward_into(batch, slices, call);
    for (size_t m = 0; m < rows.size(); ++m) {
      const Tensor all = cuda::copy_to_host(buffers[m].view, *p.stream);
      const int64_t columns = slices[m].columns();
      EXPECT_TRUE(contents(all.view.slice_columns(1, columns)) ==
                  contents(expected.matrices[m].values.view));
      const std::string margins =
          contents(all.view.slice_columns(0, 1)) + contents(all.view.slice_columns(columns + 1, 2));
      EXPECT_EQ(margins.find_first_not_of('\xff'), std::string::npos);
    }
  });
}

Tensor read_whole(const WeightSource& source, const std::string& name) {
  const TensorInfo info = *source.find(name);
  Tensor tensor = info.shape.size() == 1 ? Tensor::vector(info.type, info.shape[0])
                                         : Tensor::matrix(info.type, info.shape[0], info.shape[1]);
  source.read_rows(name, 0, info.shape[0], tensor.view.data);
  return tensor;
}

TEST_F(OnGpus, FloatWeightsOnAGpuBecomeTheCpusShards) {
  for_problems(2000, 30, [](Problem& p) {
    MemoryWeights floats;
    for (const std::string& name : p.weights.names()) {
      floats.add(name, cuda::copy_to_gpu(read_whole(p.weights, name).view, *p.stream));
    }
    const auto on_cpu =
        shard_quant_model(p.model, p.weights, {.sharding_plan = p.plan}).model.weights();
    const auto on_gpu = shard_quant_model(p.model, floats, on_gpus(p.plan)).model.weights();
    ASSERT_EQ(on_gpu->names(), on_cpu->names());
    for (const std::string& name : on_cpu->names()) {
      EXPECT_TRUE(contents(read_whole(*on_gpu, name).view) ==
                  contents(read_whole(*on_cpu, name).view))
          << name;
    }
  });
}

TEST_F(OnGpus, ARowThatCannotBeQuantizedIsRefusedInTheCpusWords) {
  const Model model =
      complete_model({{{.tables = {{.name = "t", .num_embeddings = 9, .embedding_dim = 2}}}}});
  std::vector<float> values(18, 1);
  values[15] = std::nanf("");
  const auto stream = stream_of_rank(0);
  MemoryWeights floats;
  floats.add("ebc.embedding_bags.t.weight",
             cuda::copy_to_gpu(TensorView::matrix(view_of(values).data, ScalarType::kFloat32, 9, 2),
                               *stream));
  const ShardingPlan plan{{{"ebc", "t", ShardingType::kRowWise, {0, 0}}}, 1};
  EXPECT_MENTIONS(refusal([&] { shard_quant_model(model, floats, on_gpus(plan)); }),
                  "table 't' in 'ebc': row 7 has nan in column 1");
}

TEST_F(OnGpus, ThreadsCallAtOnceFromDifferentRanks) {
  const Model model = three_tables();
  const RandomWeights weights(model, 1);
  const ShardingPlan plan = plan_of_three(ShardingType::kRowWise, {0, 1, 2});
  const ShardedModel sharded = shard_quant_model(model, weights, on_gpus(plan)).model;
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int t = 0; t < 4; ++t) {
    threads.emplace_back([&, t] {
      const auto stream = stream_of_rank(t % 3);
      for (int i = 0; i < 5; ++i) {
        const Batch batch = make_random_batch(model, {static_cast<uint64_t>(10 * t + i), true});
        expect_unsharded_on_gpu(model, weights, batch, plan,
                                sharded.forward(to_gpu(batch, *stream), {stream->handle()}),
                                stream->handle());
      }
    });
  }
}

TEST_F(OnGpus, TheCommandsRunAndVerify) {
  const auto run = [](std::vector<const char*> words) {
    words.insert(words.begin(), "shardwright");
    words.insert(words.end(), {"--device", "cuda"});
    testing::internal::CaptureStdout();
    testing::internal::CaptureStderr();
    const int code = cli::run_program(words);
    return std::to_string(code) + testing::internal::GetCapturedStdout() +
           testing::internal::GetCapturedStderr();
  };
  const char* criteo = "configs/criteo_kaggle.json";
  const std::string verified = run({"verify", criteo, "--max-rows", "500", "--batch-size", "16",
                                    "--world-size", "3", "--gpus", "0"});
  EXPECT_MENTIONS(verified, "0Sharded  26 tables");
  EXPECT_MENTIONS(verified, "all 6656 values equal the unsharded reference");
  EXPECT_MENTIONS(
      run({"bench", criteo, "--max-rows", "50", "--batch-size", "4", "--iterations", "2"}),
      ", CUDA\n");
  const std::string calibrated = run({"calibrate", "--world-size", "1", "--seconds", "0.01",
                                      "--max-rows", "20", "--max-batch-size", "1"});
  ASSERT_EQ(calibrated.front(), '0') << calibrated;
  const Topology measured =
      parse_topology(parse_json(calibrated.substr(1, calibrated.rfind('}')), "the topology"));
  EXPECT_EQ(measured.compute_device, DeviceType::kCuda);
  EXPECT_TRUE(measured.costs.id_ns && measured.costs.write_gb_per_s);
  EXPECT_FALSE(measured.costs.route_ns || measured.costs.intra_host_gb_per_s);
  EXPECT_MENTIONS(run({"verify", criteo, "--max-rows", "50", "--world-size", "3", "--gpus", "0,0"}),
                  "2 GPUs are named for 3 ranks");
  EXPECT_MENTIONS(run({"verify", criteo, "--max-rows", "50", "--world-size", "99"}),
                  "the plan has 99 ranks, but this process sees");
  EXPECT_MENTIONS(run({"verify", criteo, "--max-rows", "50", "--gpus", "99"}),
                  "there is no cuda:99");

  const std::string interop = "tests/interop/fixtures/sequence/";
  const std::string paths[] = {interop + "config.json", interop + "unsplit.safetensors",
                               interop + "batch.safetensors"};
  const auto run_on = [&](const char* device) {
    testing::internal::CaptureStdout();
    EXPECT_EQ(cli::run_program(std::vector{"shardwright", "run", paths[0].c_str(), "--weights",
                                           paths[1].c_str(), "--input", paths[2].c_str(),
                                           "--device", device}),
              0);
    return testing::internal::GetCapturedStdout();
  };
  EXPECT_EQ(run_on("cuda"), run_on("cpu"));
}

}  // namespace
}  // namespace shardwright
