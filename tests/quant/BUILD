load("//tools:rules.bzl", "sw_test")

sw_test(
    name = "quant_test",
    srcs = [
        "pool_rows_test.cc",
        "quant_test.cc",
    ],
    deps = [
        "//core:internal",
        "//quant",
        "//quant:rows",
        "//quant/cpu",
    ],
)
