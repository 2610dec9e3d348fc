load("//tools:rules.bzl", "sw_test")

sw_test(
    name = "sharding_test",
    srcs = [
        "counting_tables.h",
        "lookup_test.cc",
        "serving_test.cc",
    ],
    deps = [
        "//inference",
        "//tests/support:errors",
        "//tests/support:mentions",
    ],
)
