# The programs of `tools/gpu-run --rehearse`: the real ones' objects, linked against emulated GPUs.

load("//python/native:extension.bzl", "python_extension")
load("//tools:nvcc.bzl", "ONLY_WITH_CUDA")
load("//tools:rules.bzl", "sw_binary")

[
    sw_binary(
        name = name,
        testonly = True,
        target_compatible_with = ONLY_WITH_CUDA,
        deps = [
            "//tests/cuda:rehearsal_gpu",
            program,
        ],
    )
    for name, program in [
        ("gpu_check", "//bench/cuda:main"),
        ("on_gpu_test", "//tests/cuda:suites"),
        ("shardwright", "//cli:main"),
    ]
]

sw_binary(
    name = "shardwright-rank",
    srcs = ["rank_main.cc"],
    target_compatible_with = ONLY_WITH_CUDA,
    deps = [
        "//cli:commands",
        "//comm/c10d:internal",
        "//tests/cuda:rehearsal_gpu",
        "//tests/cuda:via_host",
    ],
)

python_extension(
    name = "_native.abi3.so",
    first = ["//tests/cuda:rehearsal_gpu"],
    target_compatible_with = ONLY_WITH_CUDA,
)

sw_binary(
    name = "shardwright-serve",
    deps = [
        "//cli:serve_main",  # do not sort
        "//tests/cuda:rehearsal_gpu",
    ],
)
