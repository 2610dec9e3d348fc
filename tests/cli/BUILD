load("//tools:rules.bzl", "sw_test")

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
