load("//tools:rules.bzl", "sw_library", "sw_test")

sw_library(
    name = "output_bytes",
    testonly = True,
    srcs = ["output_bytes.cc"],
    hdrs = ["output_bytes.h"],
    copts = ["-O1"],
    deps = [
        "//sharding",
        "@googletest",
    ],
)

sw_test(
    name = "calibration_test",
    deps = [
        "//core:internal",
        "//inference/calibration",
    ],
)

sw_test(
    name = "inference_test",
    srcs = [
        "cases_test.cc",
        "checkpoint_file_test.cc",
        "property_test.cc",
        "quantize_test.cc",
    ],
    deps = [
        ":output_bytes",
        "//comm/threads:internal",
        "//inference:internal",
        "//sharding/store",
        "//tests/support:batch_steps",
        "//tests/support:checkpoint_edits",
        "//tests/support:config_case",
        "//tests/support:errors",
        "//tests/support:expect_unsharded",
        "//tests/support:mentions",
        "//tests/support:random_problem",
        "//tests/support:scratch_folder",
    ],
)

sw_test(
    name = "large_test",
    size = "large",
    tags = ["large"],
    deps = [
        "//inference:internal",
        "//tests/support:expect_unsharded",
    ],
)
