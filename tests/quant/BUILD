load("//tools:rules.bzl", "sw_test")

sw_test(
    name = "quant_test",
    deps = [
        "//core:internal",
        "//quant",
        "//quant:rows",
        "//quant/cpu",
    ],
)
