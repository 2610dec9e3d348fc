load("//tools:rules.bzl", "sw_test")

sw_test(
    name = "torch_test",
    data = ["//tests/interop:fixture_files"],
    deps = [
        "//core",
        "//formats",
        "//inference",
        "//inference/torch",
        "//tests/support:errors",
        "//tests/support:mentions",
        "@libtorch",
    ],
)

sw_test(
    name = "examples_test",
    size = "small",
    data = [
        "//examples:dlrm",
        "//examples:ranking",
    ],
)
