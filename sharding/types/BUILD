load("//tools:rules.bzl", "sw_library")

# Options, outputs and statistics.
sw_library(
    name = "types",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:sharding_and_above"],
    deps = ["//core:internal"],
)
