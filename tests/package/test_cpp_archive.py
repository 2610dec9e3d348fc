"""The archive of tools/package, unpacked elsewhere, under the machine's own CMake and compiler."""

import os
import re
import runpy
import shlex
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.tables import served_state, write_version
from tools.interop.server import Server


def make_package(run, root, folder, *options):
    run(root / "tools/package", *options, "made", cwd=folder)
    (archive,) = (folder / "made").iterdir()
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    return (folder / archive.name.removesuffix(".tar.gz")).rename(folder / "moved elsewhere")


@pytest.fixture(scope="module")
def package(run, root, tmp_path_factory):
    return make_package(run, root, tmp_path_factory.mktemp("archive"))


@pytest.fixture(scope="module")
def cuda_package(run, root, tmp_path_factory):
    return make_package(run, root, tmp_path_factory.mktemp("archive"), "--cuda")


def configure(run, package, source, build, *settings, code=0):
    return run("cmake", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={package}", *settings, code=code)


def test_the_command_runs_without_the_toolchain(run, root, package, toolchain):
    program = package / "bin/shardwright"
    run(program, "verify", root / "configs/criteo_kaggle.json", "--world-size", 2, "--max-rows", 100, env={})
    assert str(toolchain) not in run("ldd", program)


def test_the_server_runs_without_the_toolchain(run, package, tmp_path):
    write_version(package / "bin/shardwright", tmp_path, 1)
    with Server(package / "bin/shardwright", tmp_path, env={}) as server:
        assert served_state(server) == (1, 0)
    assert os.environ["SHARDWRIGHT_CACHE"] not in run("ldd", package / "bin/shardwright-serve")


def test_the_command_starts_processes_once_it_is_shown_libtorch(run, root, package, toolchain):
    arguments = ["verify", root / "configs/criteo_kaggle.json", "--world-size", 2, "--max-rows", 100, "--processes"]
    run(package / "bin/shardwright", *arguments, env={"LD_LIBRARY_PATH": str(toolchain / "lib")})


def test_cmake_builds_the_example_without_libtorch(run, package, toolchain, tmp_path):
    configure(run, package, package / "share/shardwright/examples", tmp_path)
    run("cmake", "--build", tmp_path, "--target", "ranking")
    assert "movie 41" in run(tmp_path / "ranking", env={})
    assert not re.search(f"libtorch|{re.escape(str(toolchain))}", run("ldd", tmp_path / "ranking"))


def test_only_the_public_headers_are_installed_and_each_compiles_alone(run, root, package, toolchain):
    include = package / "include/shardwright"
    installed = {str(path.relative_to(include)) for path in include.rglob("*.h") if "third_party" not in path.parts}
    assert installed == set(runpy.run_path(root / "tools/public_headers.bzl")["PUBLIC_HEADERS"])
    paths = [f"-I{package}/include", f"-I{include}/third_party", f"-idirafter{toolchain}/include"]
    paths.append(f"-idirafter{toolchain}/include/torch/csrc/api/include")

    def compile_alone(header):
        run("c++", "-std=c++20", "-fsyntax-only", "-w", *paths, "-xc++", include / header)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_alone, installed))


def test_a_missing_libtorch_is_explained(run, package, tmp_path):
    project = "cmake_minimum_required(VERSION 3.18)\nproject(p CXX)\nfind_package(shardwright REQUIRED torch)\n"
    (tmp_path / "CMakeLists.txt").write_text(project)
    printed = configure(run, package, tmp_path, tmp_path / "build", f"-DSHARDWRIGHT_LIBTORCH={tmp_path}", code=1)
    assert "SHARDWRIGHT_LIBTORCH" in printed


def test_cmake_builds_the_readmes_example_with_libtorch(run, root, package, toolchain, tmp_path):
    """The README's lines take the place of those that shard the DLRM in the example."""
    source = shutil.copytree(package / "share/shardwright/examples", tmp_path / "source")
    (fragment,) = re.findall(r"```cpp\n(.*?)```", (root / "README.md").read_text(), re.DOTALL)
    text, count = re.subn(r"  auto \[model, plan\] = .*\n", lambda _: fragment, (source / "dlrm.cc").read_text())
    assert count == 1
    (source / "dlrm.cc").write_text(text)
    configure(run, package, source, tmp_path / "build", f"-DSHARDWRIGHT_LIBTORCH={toolchain}")
    assert "shardwright_torch" not in run("cmake", "--build", tmp_path / "build", "--target", "dlrm")  # It is prebuilt.
    run(tmp_path / "build/dlrm")


def test_cpp_serves_a_dlrm_that_python_trained(run, root, trained_dlrm):
    flags = shlex.split(os.environ.get("SHARDWRIGHT_BAZEL_FLAGS", ""))
    run(root / "tools/bazel", "build", *flags, "//examples:serve_dlrm")
    assert "From TorchRec" in run(root / "bazel-bin/examples/serve_dlrm", trained_dlrm, cwd=trained_dlrm)


@pytest.mark.release
def test_cmake_builds_the_examples_with_another_libtorch(run, package, pytorch_folder, trained_dlrm, tmp_path):
    configure(
        run, package, package / "share/shardwright/examples", tmp_path, f"-DSHARDWRIGHT_LIBTORCH={pytorch_folder}"
    )
    run("cmake", "--build", tmp_path, "--parallel", os.cpu_count())
    run(tmp_path / "dlrm")
    run(tmp_path / "serve_dlrm", trained_dlrm)
    assert str(pytorch_folder) in run("ldd", tmp_path / "dlrm")


def test_the_cuda_archive_needs_no_toolkit_and_also_works_on_the_cpu(run, root, cuda_package, tmp_path):
    verify = [cuda_package / "bin/shardwright", "verify", root / "configs/criteo_kaggle.json", "--max-rows", 100]
    run(*verify, env={})
    refused = run(*verify, "--device", "cuda", code=1, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "this machine cannot look up on cuda" in refused
    configure(run, cuda_package, cuda_package / "share/shardwright/examples", tmp_path)
    run("cmake", "--build", tmp_path, "--target", "ranking")
    assert "movie 41" in run(tmp_path / "ranking", env={})
    assert b".nv_fatbin" in (tmp_path / "ranking").read_bytes()


@pytest.mark.release
@pytest.mark.parametrize("libtorch", ["prebuilt", "without_cuda", "wheel"])
def test_the_cuda_archive_builds_with_any_libtorch(
    run, root, cuda_package, toolchain, pytorch_folder, tmp_path, libtorch
):
    cuda = os.environ["SHARDWRIGHT_CUDA"]
    folder = {"prebuilt": cuda, "without_cuda": toolchain, "wheel": pytorch_folder}[libtorch]
    settings = [f"-DSHARDWRIGHT_LIBTORCH={folder}", f"-DCUDAToolkit_ROOT={cuda}/targets/x86_64-linux"]
    configure(run, cuda_package, cuda_package / "share/shardwright/examples", tmp_path, *settings)
    printed = run("cmake", "--build", tmp_path, "--target", "dlrm", "--parallel", os.cpu_count())
    assert ("shardwright_torch" in printed) == (libtorch != "prebuilt")
    assert ("libc10_cuda" in run("ldd", tmp_path / "dlrm")) == (libtorch != "without_cuda")
    run(tmp_path / "dlrm")
