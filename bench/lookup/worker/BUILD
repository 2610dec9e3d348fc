load("//tools:rules.bzl", "sw_binary")

sw_binary(
    name = "worker",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    linkopts = ["-ldl"],
    deps = [
        "//inference:internal",
        "@cli11",
    ],
)
