load("//tools:rules.bzl", "sw_library")

# It only hands memory to LibTorch, so it is optimized lightly, to compile sooner.
sw_library(
    name = "c10d",
    srcs = [
        "adapter.cc",
        "join.cc",
    ],
    hdrs = [
        "adapter.h",
        "join.h",
    ],
    copts = ["-O1"],
    visibility = ["//visibility:public"],
    deps = [
        "//comm",
        "//core",
        "//third_party/gloo:declarations",
        "@libtorch",
    ],
)
