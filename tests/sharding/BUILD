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

sw_test(
    name = "spill_test",
    srcs = [
        "file_faults_test.cc",
        "row_cache_test.cc",
        "spill_test.cc",
        "stored_table.h",
    ],
    copts = ["-O1"],
    deps = [
        "//inference:internal",
        "//planner",
        "//sharding/spill",
        "//tests/support:errors",
        "//tests/support:mentions",
        "//tests/support:scratch_folder",
        "//tests/support:zipf",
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
