load("//tools:rules.bzl", "sw_library")

# Ranks that do not know each other: one rank's shards, and a caller that has none.
sw_library(
    name = "remote",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:server_and_above"],
    deps = [
        "//core:internal",
        "//quant",
        "//quant/cuda",
        "//sharding",
        "//sharding/collective",
        "//sharding/cpu",
        "//sharding/cuda",
        "//sharding/lookup",
        "//sharding/store",
        "//sharding/types",
    ],
)
