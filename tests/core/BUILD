load("//tools:rules.bzl", "sw_test")

sw_test(
    name = "core_test",
    size = "small",
    srcs = glob(["*.cc"]),
    deps = [
        "//core:internal",
        "//tests/support:errors",
        "//tests/support:mentions",
        "//tests/support:scratch_folder",
    ],
)
