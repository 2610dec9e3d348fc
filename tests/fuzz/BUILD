load("//tools:rules.bzl", "sw_binary", "sw_library", "sw_test")

sw_library(
    name = "mutate",
    testonly = True,
    srcs = ["mutate.cc"],
    hdrs = ["mutate.h"],
    copts = ["-O1"],
    deps = ["//core:internal"],
)

sw_library(
    name = "targets",
    testonly = True,
    srcs = [
        "request_targets.cc",
        "targets.cc",
    ],
    hdrs = [
        "request_targets.h",
        "targets.h",
    ],
    copts = [
        "-O0",
        "-U_FORTIFY_SOURCE",
    ],
    deps = [
        "//inference:internal",
        "//server/model:signature",
        "//server/protocol:json",
        "//server/protocol:protobuf",
        "//sharding/cpu",
        "//tests/support:expect_unsharded",
        "//tests/support:scratch_folder",
    ],
)

sw_test(
    name = "fuzz_test",
    data = glob(["seeds/**"]) + ["//tests/formats:version_1"],
    deps = [
        ":mutate",
        ":targets",
    ],
)

sw_library(
    name = "libfuzzer_main",
    testonly = True,
    srcs = ["libfuzzer_main.cc"],
    copts = [
        "-O0",
        "-U_FORTIFY_SOURCE",
    ],
    deps = [":targets"],
    alwayslink = True,
)

# Only Clang can link it; tools/fuzz does.
sw_binary(
    name = "libfuzzer",
    testonly = True,
    linkopts = ["-fsanitize=fuzzer"],
    tags = ["manual"],
    deps = [":libfuzzer_main"],
)
