"""The C++ rules with the project's options."""

# Results must not depend on where the compiler chooses to fuse a multiply and an add.
_COPTS = ["-std=c++20", "-ffp-contract=off"]

def sw_library(name, copts = [], **kwargs):
    """A library whose headers are included as "shardwright/<package>/<file>.h"."""
    native.cc_library(name = name, copts = _COPTS + copts, include_prefix = "shardwright/" + native.package_name(), **kwargs)

def sw_binary(name, copts = [], **kwargs):
    native.cc_binary(name = name, copts = _COPTS + copts, **kwargs)

def sw_test(name, srcs = None, deps = [], copts = [], size = "medium", **kwargs):
    """A GoogleTest program, by default from <name>.cc. Its own code is not optimized, so that it compiles fast."""
    native.cc_test(
        name = name,
        size = size,
        srcs = srcs or [name + ".cc"],
        copts = _COPTS + ["-O0", "-U_FORTIFY_SOURCE"] + copts,
        deps = deps + ["@googletest"],
        **kwargs
    )
