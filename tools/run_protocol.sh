#!/usr/bin/env bash
# Run all steps of a protocol. The same as `adapt protocol`.
exec "$(dirname "$0")/python" -m adapt protocol "$@"
