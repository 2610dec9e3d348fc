load("//tools:rules.bzl", "sw_library")

package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

sw_library(
    name = "errors",
    hdrs = ["errors.h"],
    deps = ["//core:internal"],
)

sw_library(
    name = "mentions",
    hdrs = ["mentions.h"],
    deps = ["@googletest"],
)

sw_library(
    name = "batch_steps",
    srcs = ["batch_steps.cc"],
    hdrs = ["batch_steps.h"],
    copts = ["-O1"],
    deps = [
        "//core:internal",
        "//formats",
        "@googletest",
    ],
)

sw_library(
    name = "command_line",
    srcs = ["command_line.cc"],
    hdrs = ["command_line.h"],
    data = ["//cli:shardwright"],
)

sw_library(
    name = "edited_weights",
    srcs = ["edited_weights.cc"],
    hdrs = ["edited_weights.h"],
    copts = ["-O1"],
    deps = [
        "//core:internal",
        "//inference:internal",
        "//quant",
    ],
)

sw_library(
    name = "expect_unsharded",
    srcs = ["expect_unsharded.cc"],
    hdrs = ["expect_unsharded.h"],
    copts = ["-O1"],
    deps = [
        "//core:internal",
        "//quant",
        "//sharding",
        "@googletest",
    ],
)

sw_library(
    name = "random_problem",
    srcs = ["random_problem.cc"],
    hdrs = ["random_problem.h"],
    copts = ["-O1"],
    deps = [
        "//core:internal",
        "//sharding",
    ],
)

sw_library(
    name = "scratch_folder",
    hdrs = ["scratch_folder.h"],
    deps = ["@googletest"],
)

sw_library(
    name = "checkpoint_edits",
    srcs = ["checkpoint_edits.cc"],
    hdrs = ["checkpoint_edits.h"],
    copts = ["-O1"],
    deps = ["//formats"],
)

sw_library(
    name = "config_case",
    srcs = ["config_case.cc"],
    hdrs = ["config_case.h"],
    copts = ["-O1"],
    data = ["//configs:cases"],
    deps = [
        ":batch_steps",
        ":expect_unsharded",
        ":mentions",
        "//inference:internal",
        "@googletest",
    ],
)

sw_library(
    name = "test_group",
    srcs = ["test_group.cc"],
    hdrs = ["test_group.h"],
    copts = ["-O1"],
    deps = [
        "//comm:internal",
        "//comm/c10d:internal",
        "//comm/threads:internal",
        "@googletest",
    ],
)

sw_library(
    name = "zipf",
    testonly = False,
    hdrs = ["zipf.h"],
    visibility = ["//:leaves"],
    deps = ["//core:internal"],
)
