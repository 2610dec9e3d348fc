load("//tools:rules.bzl", "sw_library", "sw_test")

sw_library(
    name = "net",
    testonly = True,
    hdrs = ["net.h"],
    deps = [
        "//core:internal",
        "//inference/torch:internal",
        "//tests/support:errors",
        "//tests/support:mentions",
        "@googletest",
    ],
)

sw_test(
    name = "torch_test",
    srcs = [
        "collections_test.cc",
        "module_tree_test.cc",
    ],
    data = ["//tests/interop:fixture_files"],
    deps = [
        ":net",
        "//formats",
        "//inference:internal",
        "//inference/torch:internal",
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
