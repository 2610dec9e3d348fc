load("//tools:rules.bzl", "sw_library")

# ShardedModel, which wires the folders below together.
sw_library(
    name = "sharding",
    srcs = [
        "selection.cc",
        "selection.h",
        "sharded_model.cc",
    ],
    hdrs = [
        "device/gpu_call.h",
        "group_options.h",
        "outputs.h",
        "sharded_model.h",
        "stats.h",
    ],
    implementation_deps = [
        "//comm:internal",
        "//sharding/collective",
        "//sharding/cpu",
        "//sharding/cuda",
        "//sharding/lookup",
        "//sharding/store",
    ],
    visibility = [
        "//:inference_and_above",
        "//sharding/remote:__pkg__",
    ],
    deps = [
        "//core:internal",
        "//sharding/types",
    ],
)
