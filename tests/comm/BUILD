load("//tools:rules.bzl", "sw_test")

sw_test(
    name = "comm_test",
    srcs = [
        "collectives_test.cc",
        "failure_test.cc",
        "shared_memory_test.cc",
    ],
    deps = [
        "//comm:internal",
        "//comm/c10d:internal",
        "//tests/support:errors",
        "//tests/support:mentions",
        "//tests/support:test_group",
        "@libtorch",
    ],
)

sw_test(
    name = "process_group_test",
    deps = [
        "//comm/c10d:internal",
        "//inference/torch:internal",
        "//tests/support:errors",
        "//tests/support:mentions",
        "//tests/support:scratch_folder",
        "//tests/support:test_group",
        "//third_party/gloo:declarations",
        "@libtorch",
    ],
)

sw_test(
    name = "large_test",
    size = "large",
    tags = ["large"],
    deps = ["//tests/support:test_group"],
)
