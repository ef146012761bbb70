#!/usr/bin/env bash
# Sets everything up, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/environment.sh test
exec python -m pytest "$@"
