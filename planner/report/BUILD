load("//tools:rules.bzl", "sw_public_library")

sw_public_library(
    name = "report",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    copts = ["-O1"],
    deps = [
        "//core:internal",
        "//planner",
        "@fmt",
    ],
)
