load("//tools:rules.bzl", "sw_library")

# input_dist, lookup and output_dist on GPUs.
sw_library(
    name = "cuda",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:leaves",
        "//sharding:__subpackages__",
    ],
    deps = [
        "//core:internal",
        "//quant/cuda",
        "//sharding/lookup",
        "//sharding/store",
        "//sharding/types",
    ],
)
