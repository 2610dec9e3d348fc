load("//tools:rules.bzl", "sw_library", "sw_test")

sw_library(
    name = "mutate",
    testonly = True,
    srcs = ["mutate.cc"],
    hdrs = ["mutate.h"],
    copts = ["-O1"],
    deps = ["//core:internal"],
)

sw_test(
    name = "fuzz_test",
    data = ["//tests/formats:version_1"],
    deps = [
        ":mutate",
        "//inference:internal",
        "//tests/support:expect_unsharded",
        "//tests/support:scratch_folder",
    ],
)
