load("//tools:rules.bzl", "sw_library")

sw_library(
    name = "formats",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    implementation_deps = ["@utfcpp"],
    visibility = ["//:inference_and_above"],
    deps = [
        "//core:internal",
        "@fmt",
        "@nlohmann_json",
        "@xxhash",
    ],
)
