load("//tools:rules.bzl", "sw_library")
load(":extension.bzl", "python_extension")

exports_files(["exports.map"])

python_extension(name = "_native.so")

# It only hands memory to the engine, so it is optimized lightly.
sw_library(
    name = "bindings",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    copts = [
        "-O1",
        "-fvisibility=hidden",
    ],
    linkstatic = True,  # Only the extension has nanobind's own code.
    visibility = ["//tests/cuda/rehearsal:__pkg__"],
    deps = [
        "//cli:commands",
        "//comm:internal",
        "//core:internal",
        "//formats",
        "//inference:internal",
        "//planner",
        "//planner/report:internal",
        "//quant/cuda",
        "//server/capacity",
        "//sharding",
        "@dlpack",
        "@nanobind",
    ],
    alwayslink = True,
)
