load("//tools:rules.bzl", "sw_public_library")

sw_public_library(
    name = "threads",
    srcs = ["thread_group.cc"],
    hdrs = ["thread_group.h"],
    deps = [
        "//comm:internal",
        "//core:internal",
    ],
)
