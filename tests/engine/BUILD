load("//tools:rules.bzl", "sw_test")

sw_test(
    name = "engine_test",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    deps = [
        "//comm:internal",
        "//comm/threads:internal",
        "//inference:internal",
        "//planner",
        "//sharding/cpu",
        "//sharding/cuda",
        "//sharding/lookup",
        "//sharding/remote",
        "//sharding/store",
        "//tests/cuda:rehearsal_gpu",
        "//tests/cuda:via_host",
        "//tests/support:edited_weights",
        "//tests/support:errors",
        "//tests/support:expect_unsharded",
        "//tests/support:mentions",
        "//tests/support:random_problem",
        "//tests/support:scratch_folder",
    ],
)
