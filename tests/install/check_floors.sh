#!/usr/bin/env bash
# Runs the tests with every dependency at the lowest version that pyproject.toml allows. Downloads about 4 GB.
# usage: check_floors.sh PYTHON [PYTEST_FLAG...]
set -euo pipefail
python=$1
shift
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" -m venv "$scratch/venv"
git clone --quiet "$repository" "$scratch/source"
cd "$scratch/source"
source ../venv/bin/activate
pip install --quiet uv

install_floors() {
    uv pip compile --quiet --resolution lowest-direct "$@" pyproject.toml >../floors.txt
    uv pip install --quiet --requirements ../floors.txt --editable '.[test]'
}

install_floors --extra plot
# The soak must stall a gRPC reader, and the oldest grpcio ignores the option that narrows its window.
pytest "$@" --ignore tests/cluster/serve --ignore tests/soak

# Ray Serve has higher floors of its own, so it comes second.
install_floors --extra serve
pytest "$@" tests/cluster/serve
