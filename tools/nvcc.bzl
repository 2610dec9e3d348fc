"""Building for NVIDIA GPUs, under --config=cuda."""

_ENABLED = Label("//tools:cuda")

def with_cuda(value, otherwise = []):
    return select({_ENABLED: value, "//conditions:default": otherwise})

# For target_compatible_with: without --config=cuda, patterns such as //... pass the target over.
ONLY_WITH_CUDA = with_cuda([], otherwise = [Label("//tools:incompatible")])

_FLAGS = [
    "-std=c++20",
    "-O3",
    "-Xcompiler=-fPIC",
    "--expt-relaxed-constexpr",
    # Machine code for A100 and H100, and PTX, which a driver compiles for any later GPU.
    "--generate-code=arch=compute_80,code=sm_80",
    "--generate-code=arch=compute_90,code=[sm_90,compute_90]",
    # Results must not depend on where the compiler chooses to fuse a multiply and an add.
    "--fmad=false",
    # A kernel that spills registers, or keeps an array in local memory, does not build.
    "-Xptxas=--verbose,--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error",
    "--Werror=all-warnings",
    # It takes TensorView's conversion to const for a useless one, though a constraint removes that.
    "--diag-suppress=554",
]

def _nvcc_object_impl(ctx):
    headers = cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
    )
    output = ctx.actions.declare_file(ctx.label.name + ".pic.o")
    arguments = ctx.actions.args().add_all(_FLAGS)
    arguments.add_all(headers.defines, format_each = "-D%s")
    arguments.add_all(headers.includes, format_each = "-I%s")
    arguments.add_all(headers.system_includes, before_each = "-isystem")
    arguments.add("-c", ctx.file.src).add("-o", output)
    ctx.actions.run_shell(
        command = 'report=$1; shift; "$@" 2>"$report" || { cat "$report" >&2; exit 1; }',
        arguments = [ctx.outputs.resource_report.path, ctx.file._nvcc.path, arguments],
        inputs = depset([ctx.file.src, ctx.file._nvcc], transitive = [headers.headers]),
        outputs = [output, ctx.outputs.resource_report],
        mnemonic = "Nvcc",
        progress_message = "Compiling %{label} with nvcc",
        use_default_shell_env = True,
    )
    return DefaultInfo(files = depset([output]))

nvcc_object = rule(
    doc = "Compiles one .cu file to an object, for the srcs of a library that links @cuda//:runtime.",
    implementation = _nvcc_object_impl,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo]),
        "resource_report": attr.output(doc = "What ptxas says of each kernel's registers and memory.", mandatory = True),
        "src": attr.label(allow_single_file = [".cu"]),
        "_nvcc": attr.label(allow_single_file = True, default = "@cuda//:nvcc"),
    },
)
