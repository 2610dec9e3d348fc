"""Links the package's extension."""

load("//tools:rules.bzl", "sw_binary")

def python_extension(name, first = [], **kwargs):
    """It carries its own libstdc++ and exports one symbol, so it loads beside whichever PyTorch the process has.

    Args:
      name: The file.
      first: Libraries whose definitions take the place of the product's.
      **kwargs: For cc_binary.
    """
    sw_binary(
        name = name,
        additional_linker_inputs = ["//python/native:exports.map"],
        linkopts = [
            "-l:libstdc++.a",
            "-Wl,--version-script=$(location //python/native:exports.map)",
            "-Wl,--strip-all",
        ],
        linkshared = True,
        deps = first + ["//python/native:bindings"],
        **kwargs
    )
