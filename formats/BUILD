load("//tools:rules.bzl", "sw_library")

sw_library(
    name = "formats",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:inference_and_above"],
    deps = [
        "//core",
        "@fmt",
        "@nlohmann_json",
        "@xxhash",
    ],
)
