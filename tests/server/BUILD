load("//tools:rules.bzl", "sw_binary", "sw_test")

# The parts. The Python tests beside it run real processes.
sw_test(
    name = "server_test",
    srcs = glob(["*.cc"]),
    deps = [
        "//server/fleet:routing",
        "//server/protocol:json",
        "//server/runtime",
        "//tests/support:errors",
        "//tests/support:mentions",
    ],
)

sw_binary(
    name = "slow_disk.so",
    srcs = ["slow_disk.cc"],
    copts = ["-U_FORTIFY_SOURCE"],
    linkopts = ["-ldl"],
    linkshared = True,
)
