#!/bin/sh
# Sentinel keeps what it has learned in its configuration file. That part is kept, and the settings are written anew.
set -eu
: "${REDISCLI_AUTH:?the redis-password entry of the Secret is empty}"
password=$(printf %s "$REDISCLI_AUTH" | od -An -v -tx1 | tr -d '\n' | sed 's/  */\\x/g')
learned=$(grep -sE '^sentinel (monitor|known-[a-z]+|[a-z]+-epoch) ' sentinel.conf || true)

# The id comes from the host, so that the others do not count a Sentinel twice after it has lost its disk.
cat > sentinel.conf.new <<CONFIG
port $SENTINEL_PORT
requirepass "$password"
sentinel myid $(printf %s "$OWN_HOST" | sha1sum | cut -c 1-40)
sentinel resolve-hostnames yes
sentinel announce-hostnames yes
sentinel announce-ip $OWN_HOST
${learned:-sentinel monitor rollyard ${HOSTS%% *} $REDIS_PORT 2}
sentinel auth-pass rollyard "$password"
sentinel down-after-milliseconds rollyard $DOWN_AFTER_MS
sentinel failover-timeout rollyard $((DOWN_AFTER_MS * 3))
CONFIG
mv sentinel.conf.new sentinel.conf
exec redis-server sentinel.conf --sentinel "$@"
