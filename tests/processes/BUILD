load("//tools:rules.bzl", "sw_library", "sw_test")

sw_library(
    name = "small_model",
    testonly = True,
    hdrs = ["small_model.h"],
    deps = [
        "//inference:internal",
        "//tests/support:expect_unsharded",
        "//tests/support:test_group",
    ],
)

sw_test(
    name = "group_test",
    srcs = [
        "answers_test.cc",
        "changes_test.cc",
        "loading_test.cc",
        "reentry_test.cc",
        "serving_test.cc",
    ],
    deps = [
        ":small_model",
        "//inference:internal",
        "//sharding",
        "//tests/support:config_case",
        "//tests/support:edited_weights",
        "//tests/support:errors",
        "//tests/support:expect_unsharded",
        "//tests/support:mentions",
        "//tests/support:random_problem",
        "//tests/support:scratch_folder",
        "//tests/support:test_group",
    ],
)

sw_test(
    name = "commands_test",
    data = ["//configs:models"],
    deps = [
        "//formats",
        "//tests/support:command_line",
        "//tests/support:mentions",
        "//tests/support:scratch_folder",
    ],
)

sw_test(
    name = "calibrate_test",
    data = ["//configs:models"],
    deps = [
        "//formats",
        "//tests/support:command_line",
        "//tests/support:scratch_folder",
    ],
)
