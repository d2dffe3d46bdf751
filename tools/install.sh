#!/bin/sh
# Installs this checkout at the tested versions: tools/install.sh PIP EXTRAS [PIP OPTIONS]
set -eu
pip=$1 extras=$2
shift 2

# On Linux, PyPI's torch brings several GB of CUDA libraries. A torch that is already installed stays.
case "$(uname -s),$extras," in
Linux*,torch,* | Linux*,embed,* | Linux*,all,*)
  cpu_torch="$(grep '^torch==' constraints.txt)+cpu"
  "$pip" show --quiet torch 2>/dev/null ||
    "$pip" install --quiet --no-deps "$cpu_torch" 2>/dev/null ||
    "$pip" install --quiet --no-deps --retries 1 --index-url https://download.pytorch.org/whl/cpu "$cpu_torch" ||
    echo "Found no CPU build of torch; installing the default build." >&2
  ;;
esac
"$pip" install --quiet --constraint constraints.txt "$@" ".${extras:+[$extras]}"
