load("//tools:nvcc.bzl", "ONLY_WITH_CUDA")
load("//tools:rules.bzl", "sw_library", "sw_test")

package(default_visibility = ["//tests:__subpackages__"])

_UNOPTIMIZED = [
    "-O0",
    "-U_FORTIFY_SOURCE",
]

_NEEDS_GPUS = [
    "exclusive",
    "gpu",
    "no-sandbox",
]

sw_library(
    name = "graph_capture",
    hdrs = ["graph_capture.h"],
    deps = ["//quant/cuda:interface"],
)

# Either comes before //quant/cuda on the linker's command line, and so takes the place of its GPUs. The second has no
# sanitizer, for the programs of a rehearsal, which Python loads or which load LibTorch.
[
    sw_library(
        name = name,
        srcs = [
            "emulated_gpu.cc",
            "emulated_grid.cc",
            "guarded_memory.cc",
        ],
        hdrs = [
            "emulated_gpu.h",
            "emulated_grid.h",
            "guarded_memory.h",
        ],
        copts = ["-O1"] + (["-g1"] + sanitizer if sanitizer else []),
        linkopts = sanitizer,
        deps = [
            ":graph_capture",
            "//core:internal",
            "//quant/cuda",
            "//quant/cuda:bodies",
        ],
        alwayslink = True,
    )
    for name, sanitizer in [
        (
            "emulated_gpu",
            ["-fsanitize=address"],
        ),
        ("rehearsal_gpu", []),
    ]
]

sw_library(
    name = "via_host",
    srcs = ["via_host.cc"],
    hdrs = ["via_host.h"],
    copts = _UNOPTIMIZED,
    deps = [
        "//comm:internal",
        "//quant/cuda",
    ],
)

sw_library(
    name = "real_gpu",
    srcs = ["real_graph_capture.cc"],
    target_compatible_with = ONLY_WITH_CUDA,
    deps = [
        ":graph_capture",
        "//core:internal",
        "@cuda//:runtime",
    ],
    alwayslink = True,
)

sw_library(
    name = "kernel_checks",
    srcs = glob(["*_checks.cc"]),
    hdrs = [
        "canvas.h",
        "kernel_checks.h",
        "tunings.h",
    ],
    copts = ["-O1"],
    visibility = ["//:leaves"],
    deps = [
        "//core:internal",
        "//quant:rows",
        "//quant/cuda",
    ],
)

sw_library(
    name = "gpu_test",
    testonly = True,
    srcs = ["gpu_test.cc"],
    hdrs = ["gpu_test.h"],
    copts = _UNOPTIMIZED,
    deps = [
        "//inference:internal",
        "//quant/cuda",
        "//tests/support:expect_unsharded",
        "@googletest",
    ],
)

# These two are compiled once, and linked against each kind of GPU.
sw_library(
    name = "group_suites",
    testonly = True,
    srcs = ["group_test.cc"],
    hdrs = ["gpu_group.h"],
    copts = _UNOPTIMIZED,
    deps = [
        ":gpu_test",
        "//comm:internal",
        "//tests/support:config_case",
        "//tests/support:errors",
        "//tests/support:mentions",
        "//tests/support:random_problem",
    ],
    alwayslink = True,
)

sw_library(
    name = "suites",
    testonly = True,
    srcs = [
        "calls_test.cc",
        "changes_test.cc",
        "engine_test.cc",
        "kernels_test.cc",
        "same_bits_test.cc",
        "spill_test.cc",
        "thread_gpu_group.cc",
    ],
    copts = _UNOPTIMIZED,
    data = [
        "//configs:models",
        "//tests/interop:fixture_files",
    ],
    deps = [
        ":gpu_test",
        ":graph_capture",
        ":group_suites",
        ":kernel_checks",
        ":via_host",
        "//bench/cuda:lookup_benchmark",
        "//cli:commands",
        "//comm/threads:internal",
        "//tests/support:config_case",
        "//tests/support:edited_weights",
        "//tests/support:errors",
        "//tests/support:expect_unsharded",
        "//tests/support:mentions",
        "//tests/support:random_problem",
        "@googletest",
    ],
    alwayslink = True,
)

sw_test(
    name = "emulated_test",
    srcs = [
        "costs_test.cc",
        "emulator_test.cc",
        "tuning_test.cc",
    ],
    shard_count = 2,
    deps = [
        ":emulated_gpu",
        ":suites",
    ],
)

cc_test(
    name = "on_gpu_test",
    timeout = "long",
    tags = _NEEDS_GPUS,
    deps = [
        ":real_gpu",
        ":suites",
    ],
)

# It needs the compiler, and no GPU.
sw_test(
    name = "registers_test",
    data = ["//quant/cuda:launch_resources.txt"],
    tags = ["gpu"],
    target_compatible_with = ONLY_WITH_CUDA,
)

sw_test(
    name = "nccl_test",
    timeout = "long",
    srcs = ["nccl_gpu_group.cc"],
    tags = _NEEDS_GPUS,
    target_compatible_with = ONLY_WITH_CUDA,
    deps = [
        ":group_suites",
        "//comm/c10d:internal",
        "//tests/support:test_group",
        "@libtorch",
    ],
)

sw_test(
    name = "torch_gpu_test",
    tags = _NEEDS_GPUS,
    target_compatible_with = ONLY_WITH_CUDA,
    deps = [
        ":gpu_test",
        ":real_gpu",
        "//inference/torch:internal",
        "//tests/support:errors",
        "//tests/support:mentions",
        "@cuda//:libtorch",
    ],
)
