# shellcheck shell=bash
# Sourced by the other tools. Installs the toolchain on first use, and exports:
#   SHARDWRIGHT_ROOT   the checkout
#   SHARDWRIGHT_CACHE  where everything built or downloaded goes (default ~/.cache/shardwright)
#   SHARDWRIGHT_ENV    the conda environment of tools/packages.txt
#   SHARDWRIGHT_CUDA   that of tools/cuda-packages.txt, which exists once --config=cuda has been used
#   SHARDWRIGHT_SERVER that of tools/server-packages.txt

SHARDWRIGHT_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
SHARDWRIGHT_CACHE=$(realpath -m "${SHARDWRIGHT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/shardwright}")
SHARDWRIGHT_ENV=$SHARDWRIGHT_CACHE/env-$(sha256sum <"$SHARDWRIGHT_ROOT/tools/packages.txt" | cut -c1-12)
SHARDWRIGHT_CUDA=$SHARDWRIGHT_CACHE/cuda-$(sha256sum <"$SHARDWRIGHT_ROOT/tools/cuda-packages.txt" | cut -c1-12)
SHARDWRIGHT_SERVER=$SHARDWRIGHT_CACHE/server-$(sha256sum <"$SHARDWRIGHT_ROOT/tools/server-packages.txt" | cut -c1-12)
export SHARDWRIGHT_ROOT SHARDWRIGHT_CACHE SHARDWRIGHT_ENV SHARDWRIGHT_CUDA SHARDWRIGHT_SERVER

# shardwright_install PREFIX PACKAGE_LIST DESCRIPTION
shardwright_install() (
  installer=$(type -P micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}" | head -n 1 || true)
  if [[ -z $installer ]]; then
    echo "error: Shardwright installs its toolchain with micromamba, mamba or conda, and none is on PATH." >&2
    echo "Install one (https://mamba.readthedocs.io) and run this command again." >&2
    exit 1
  fi
  mkdir -p "$SHARDWRIGHT_CACHE"
  exec 9>"$1.lock"
  flock 9
  [[ -e $1/.complete ]] && exit 0
  echo "Installing $3 into $1" >&2
  rm -rf "$1" # What an interrupted install left.
  mapfile -t packages < <(grep -Ev '^(#|$)' "$SHARDWRIGHT_ROOT/tools/$2")
  "$installer" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge \
    "${packages[@]}" >&2 && touch "$1/.complete"
)

# shardwright_unpack_debian FOLDER PACKAGE: without its dependencies, and without installing it.
shardwright_unpack_debian() (
  mkdir -p "$1/lists/partial"
  apt=(apt-get -qq -o "Dir::State::Lists=$1/lists" -o "Dir::Cache=$1")
  cd "$1" && { "${apt[@]}" update && "${apt[@]}" download "$2" && dpkg-deb -x "$2"_*.deb .; } >&2
)

# Compiling needs no driver, so conda is told that there is one.
shardwright_install_cuda() {
  [[ -e $SHARDWRIGHT_CUDA/.complete ]] || CONDA_OVERRIDE_CUDA=13.0 \
    shardwright_install "$SHARDWRIGHT_CUDA" cuda-packages.txt "the CUDA toolchain (about 6 GB, once)"
}

# shardwright_packaging MODULE ARGS...: runs a script of tools/packaging.
shardwright_packaging() {
  local version=0.17.2.4
  local patchelf=$SHARDWRIGHT_CACHE/patchelf-$version python=$SHARDWRIGHT_ENV/bin/python
  [[ -x $patchelf/bin/patchelf ]] ||
    "$python" -I -m pip install --quiet --root-user-action=ignore --upgrade --target "$patchelf" "patchelf==$version" >&2
  PATCHELF=$patchelf/bin/patchelf PYTHONPATH=$SHARDWRIGHT_ROOT exec "$python" -s -P -m "tools.packaging.$1" "${@:2}"
}

[[ -e $SHARDWRIGHT_ENV/.complete ]] ||
  shardwright_install "$SHARDWRIGHT_ENV" packages.txt "the toolchain (about 3 GB, once)" || exit 1
[[ -e $SHARDWRIGHT_SERVER/.complete ]] ||
  shardwright_install "$SHARDWRIGHT_SERVER" server-packages.txt "the server's libraries (about 400 MB, once)" || exit 1
