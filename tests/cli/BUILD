load("//tools:rules.bzl", "sw_test")

sw_test(
    name = "inputs_test",
    srcs = [
        "files_test.cc",
        "limits_test.cc",
    ],
    data = ["//tests/formats:version_1"],
    deps = [
        "//formats",
        "//tests/support:checkpoint_edits",
        "//tests/support:command_line",
        "//tests/support:mentions",
        "//tests/support:scratch_folder",
    ],
)

sw_test(
    name = "large_test",
    size = "large",
    tags = ["large"],
    deps = [
        "//inference:internal",
        "//tests/support:checkpoint_edits",
        "//tests/support:command_line",
        "//tests/support:scratch_folder",
    ],
)

sw_test(
    name = "serving_commands_test",
    data = ["//configs:models"],
    deps = [
        "//formats",
        "//tests/support:command_line",
        "//tests/support:mentions",
        "//tests/support:scratch_folder",
    ],
)
