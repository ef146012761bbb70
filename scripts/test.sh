#!/usr/bin/env bash
# Sets everything up, then runs the quick tests, or with --all every test. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/environment.sh test
exec python -m pytest "$@"
