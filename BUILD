exports_files([
    "LICENSE",
    "README.md",
])

# The layers, lowest first. A package's visibility names the group of those that may use it.

package_group(
    name = "leaves",
    packages = [
        "//bench/...",
        "//cli/...",
        "//examples/...",
        "//python/...",
        "//tests/...",
    ],
)

package_group(
    name = "server_and_above",
    includes = [":leaves"],
    packages = ["//server/..."],
)

package_group(
    name = "inference_and_above",
    includes = [":server_and_above"],
    packages = ["//inference/..."],
)

package_group(
    name = "sharding_and_above",
    includes = [":inference_and_above"],
    packages = ["//sharding/..."],
)
