load("//tools:rules.bzl", "sw_library")

# Sizes a fleet of servers for a load. It runs no server, and links no gRPC.
sw_library(
    name = "capacity",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    copts = ["-O1"],
    visibility = ["//:leaves"],
    deps = [
        "//core:internal",
        "//formats",
        "//inference:internal",
        "//planner",
        "//planner/report:internal",
        "//server/model:batching",
        "//server/runtime:options",
        "@fmt",
    ],
)
