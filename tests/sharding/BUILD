load("//tools:rules.bzl", "sw_test")

sw_test(
    name = "sharding_test",
    srcs = [
        "counting_tables.h",
        "lookup_test.cc",
        "serving_test.cc",
    ],
    deps = [
        "//inference:internal",
        "//tests/support:errors",
        "//tests/support:mentions",
    ],
)

sw_test(
    name = "changes_test",
    deps = [
        "//inference:internal",
        "//tests/support:edited_weights",
        "//tests/support:errors",
        "//tests/support:expect_unsharded",
        "//tests/support:mentions",
        "//tests/support:random_problem",
        "//tests/support:scratch_folder",
    ],
)

# A few seconds of it; tools/release-check runs ten minutes.
sw_test(
    name = "soak_test",
    deps = [
        "//comm/threads:internal",
        "//inference:internal",
        "//tests/support:edited_weights",
        "//tests/support:errors",
        "//tests/support:random_problem",
        "//tests/support:scratch_folder",
    ],
)
