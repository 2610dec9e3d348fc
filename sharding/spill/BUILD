load("//tools:rules.bzl", "sw_library")

# Rows that stay in a checkpoint: reads from disk, the row cache, mappings, and updated rows.
sw_library(
    name = "spill",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    implementation_deps = [
        "@highway",
        "@liburing",
    ],
    visibility = [
        "//:inference_and_above",
        "//sharding:__subpackages__",
    ],
    deps = [
        "//core:internal",
        "//quant",
        "//quant:rows",
        "//quant/cpu",
        "//sharding/types",
    ],
)
