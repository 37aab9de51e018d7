#!/bin/sh
# The password goes in on standard input, which process lists do not show, and hex-escaped, so any character is safe.
set -eu
: "${REDISCLI_AUTH:?the redis-password entry of the Secret is empty}"
password=$(printf %s "$REDISCLI_AUTH" | od -An -v -tx1 | tr -d '\n' | sed 's/  */\\x/g')

# A backup that was put here replaces the data. Redis reads only its log, so the backup becomes the start of a new one.
if [ -e restore.rdb ]; then
  if redis-check-rdb restore.rdb; then
    rm -rf appendonlydir unsynced
    mkdir appendonlydir
    echo "file appendonly.aof.1.base.rdb seq 1 type b" > appendonlydir/appendonly.aof.manifest
    mv restore.rdb appendonlydir/appendonly.aof.1.base.rdb
  else
    echo "restore.rdb is not a whole backup, so the data stays as it was" >&2
    mv restore.rdb refused.rdb
  fi
fi

# With replicas, find-primary.sh comes before this script and has set `replication`.
if [ -n "${replication:-}" ]; then
  replication="$replication
masterauth \"$password\""
elif [ -e unsynced ]; then
  echo "this volume never got its primary's data: roll back to the release that had replicas" >&2
  exit 1
else
  # Left from a time with replicas. It would be out of date if they came back.
  rm -f sentinel.conf
fi

exec redis-server - "$@" <<CONFIG
appendonly yes
appendfsync always
auto-aof-rewrite-min-size 256mb
save ""
maxmemory $MAX_MEMORY_BYTES
maxmemory-policy noeviction
repl-diskless-sync-delay 0
requirepass "$password"
${replication:-}
CONFIG
