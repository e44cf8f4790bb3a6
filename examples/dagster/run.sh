#!/bin/sh
# Runs a Dagster job that fails, and asks jobtape about it. It needs jobtape's extra `dagster`.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
DAGSTER_HOME=$(mktemp -d)
export DAGSTER_HOME JOBTAPE_STORE="$DAGSTER_HOME/logs"
trap 'rm -rf "$DAGSTER_HOME"' EXIT
cp "$here/dagster.yaml" "$DAGSTER_HOME"

dagster job execute -f "$here/pipeline.py" >/dev/null 2>&1 || echo "the run failed"

run=$(jobtape ls | awk 'NR == 2 { print $1 }')
jobtape ls "$run"
jobtape grep '3 orders' "$run"
jobtape why "$run"
