load("//tools:rules.bzl", "sw_library")

# The weights: loading, id maps, rows, updates and versions.
sw_library(
    name = "store",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:inference_and_above",
        "//sharding:__subpackages__",
    ],
    deps = [
        "//core:internal",
        "//quant",
        "//quant:rows",
        "//quant/cpu",
        "//quant/cuda",
        "//sharding/spill",
        "//sharding/types",
    ],
)
