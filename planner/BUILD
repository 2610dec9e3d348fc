load("//tools:rules.bzl", "sw_library")

sw_library(
    name = "planner",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:inference_and_above",
        "//planner/report:__pkg__",
    ],
    deps = [
        "//core:internal",
        "@fmt",
    ],
)
