#!/bin/sh
# The password goes in on standard input, which process lists do not show, and hex-escaped, so any character is safe.
set -eu
: "${REDISCLI_AUTH:?the redis-password entry of the Secret is empty}"
password=$(printf %s "$REDISCLI_AUTH" | od -An -v -tx1 | tr -d '\n' | sed 's/  */\\x/g')
exec redis-server - <<CONFIG
dir /data
appendonly yes
appendfsync always
auto-aof-rewrite-min-size 256mb
save ""
maxmemory $MAX_MEMORY_BYTES
maxmemory-policy noeviction
requirepass "$password"
CONFIG
