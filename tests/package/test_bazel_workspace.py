"""Another Bazel workspace, made of the manual's snippets, with the machine's own compiler and its own LibTorch."""

import os
import re
import shutil

import pytest


@pytest.mark.release
def test_another_workspace_builds_the_examples(run, root, toolchain, pytorch_folder, tmp_path):
    workspace, build = re.findall(r"```starlark\n(.*?)```", (root / "docs/install.md").read_text(), re.DOTALL)
    workspace = workspace.replace("/path/to/shardwright", str(root)).replace("/path/to/libtorch", str(pytorch_folder))
    folder = tmp_path / "workspace"
    folder.mkdir()
    (folder / "WORKSPACE").write_text(workspace)
    (folder / "BUILD").write_text(f'{build}\ncc_library(name = "reports", deps = ["@shardwright//planner/report"])\n')
    for name in ("ranking.cc", "dlrm.cc"):
        shutil.copy(root / "examples" / name, folder)

    environment = {name: value for name, value in os.environ.items() if name != "SHARDWRIGHT_ENV"}
    environment["JAVA_HOME"] = str(toolchain / "lib/jvm")
    bazel = [
        toolchain / "bin/bazel-real",
        "--batch",
        f"--output_user_root={toolchain}/share/bazel",
        f"--output_base={tmp_path}/outputs",
    ]
    # The sandbox would otherwise hide a checkout that lies under /tmp.
    flags = ["--noenable_bzlmod", "--repository_disable_download", "--noincompatible_sandbox_hermetic_tmp"]
    run(*bazel, "build", *flags, "//:ranking", "//:dlrm", "//:reports", cwd=folder, env=environment)
    assert "movie 41" in run(folder / "bazel-bin/ranking")
    run(folder / "bazel-bin/dlrm")
    assert str(pytorch_folder) in run("ldd", folder / "bazel-bin/dlrm")
