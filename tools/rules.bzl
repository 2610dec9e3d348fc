"""The C++ rules with the project's options."""

load(":public_headers.bzl", "PUBLIC_HEADERS")

# Results must not depend on where the compiler chooses to fuse a multiply and an add.
_COPTS = ["-std=c++20", "-ffp-contract=off"]

def sw_library(name, copts = [], **kwargs):
    """A library whose headers are included as "shardwright/<package>/<file>.h"."""
    native.cc_library(name = name, copts = _COPTS + copts, include_prefix = "shardwright/" + native.package_name(), **kwargs)

def _public_library_impl(ctx):
    library = ctx.attr.library[CcInfo]
    whole = library.compilation_context
    is_public = lambda header: header.owner.workspace_name != ctx.label.workspace_name or any([
        header.path.endswith("/" + name) or header.path == name
        for name in PUBLIC_HEADERS
    ]) or header.owner.package.startswith("third_party/")
    return CcInfo(
        compilation_context = cc_common.create_compilation_context(
            headers = depset([header for header in whole.headers.to_list() if is_public(header)]),
            defines = whole.defines,
            includes = whole.includes,
            quote_includes = whole.quote_includes,
            system_includes = whole.system_includes,
        ),
        linking_context = library.linking_context,
    )

_public_library = rule(implementation = _public_library_impl, attrs = {"library": attr.label(providers = [CcInfo])})

def sw_public_library(name, **kwargs):
    """Two targets: "internal" has every header, for this project, and `name` the public ones, for its users."""
    sw_library(name = "internal", visibility = ["//:__subpackages__"], **kwargs)
    _public_library(name = name, library = ":internal", visibility = ["//visibility:public"])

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
