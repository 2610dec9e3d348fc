load("//tools:rules.bzl", "sw_library")

# input_dist, lookup and output_dist on the CPU.
sw_library(
    name = "cpu",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:leaves",
        "//sharding:__subpackages__",
    ],
    deps = [
        "//core:internal",
        "//quant:rows",
        "//quant/cpu",
        "//sharding/lookup",
        "//sharding/spill",
        "//sharding/store",
        "//sharding/types",
    ],
)
