#!/usr/bin/env bash
# Sets everything up, then runs the quick tests, or with --all every test. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/environment.sh test
# Two workers pay for their start on a whole tier. A choice of tests runs in one process, where -s and --pdb work.
if [[ $* == "" || $* == --all || $* == --most ]]; then set -- --numprocesses 2 --dist loadgroup "$@"; fi
exec python -m pytest "$@"
