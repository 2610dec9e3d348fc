load("//tools:rules.bzl", "sw_binary", "sw_library")

sw_library(
    name = "flag_set",
    srcs = ["flag_set.cc"],
    hdrs = ["flag_set.h"],
    copts = ["-O1"],
    deps = [
        "//core:internal",
        "//formats",
        "@cli11",
    ],
)

sw_library(
    name = "commands",
    srcs = glob(
        ["*.cc"],
        exclude = [
            "flag_set.cc",
            "main.cc",
            "rank_main.cc",
            "serve_main.cc",
        ],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = ["flag_set.h"],
    ),
    copts = ["-O1"],
    visibility = ["//:leaves"],
    deps = [
        ":flag_set",
        "//comm:internal",
        "//core:internal",
        "//formats",
        "//inference:internal",
        "//inference/calibration",
        "//planner",
        "//planner/report:internal",
        "//quant/cpu",
        "//quant/cuda",
        "//server/capacity",
        "//server/model:version_files",
        "//server/runtime:options",
        "//sharding",
        "//sharding/store",
    ],
)

sw_library(
    name = "main",
    srcs = ["main.cc"],
    visibility = ["//tests/cuda/rehearsal:__pkg__"],
    deps = [":commands"],
    alwayslink = True,
)

sw_binary(
    name = "shardwright",
    data = [":shardwright-rank"],
    visibility = ["//visibility:public"],
    deps = [":main"],
)

sw_binary(
    name = "shardwright-rank",
    srcs = ["rank_main.cc"],
    visibility = ["//visibility:public"],
    deps = [
        ":commands",
        "//comm/c10d:internal",
    ],
)

sw_library(
    name = "serve_main",
    srcs = ["serve_main.cc"],
    copts = ["-O1"],
    visibility = ["//tests/cuda/rehearsal:__pkg__"],
    deps = [
        ":commands",
        "//server",
        "//server/runtime",
    ],
    alwayslink = True,
)

sw_binary(
    name = "shardwright-serve",
    visibility = ["//visibility:public"],
    deps = [":serve_main"],
)
