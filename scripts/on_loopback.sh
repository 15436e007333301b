#!/usr/bin/env bash
# Runs a command where Ray can reach nothing: in a network namespace that has only loopback, with a scratch HOME.
# By default Ray probes cloud metadata addresses and a public DNS address. It needs Linux, unshare and ip.
#
# usage: scripts/on_loopback.sh COMMAND...
set -euo pipefail

home=$(mktemp -d)
trap 'rm -rf "$home"' EXIT
echo '{}' >"$home/ray_bootstrap_config.yaml"

namespaces=(--net)
[ "$(id -u)" = 0 ] || namespaces+=(--map-root-user)
HOME=$home RAY_TMPDIR=$home RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 \
    unshare "${namespaces[@]}" sh -c 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"' sh "$@"
