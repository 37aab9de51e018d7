#!/bin/sh
# Runs before start-redis.sh, and sets `replication` to the settings that make this node the primary or a replica.
set -eu
: "${REDISCLI_AUTH:?the redis-password entry of the Secret is empty}"
trap 'exit 1' TERM

# A line for each Sentinel that answers: its epoch, which grows with each failover, the primary, and its replicas' count.
ask_sentinels() {
  for host in $HOSTS; do
    timeout 2 redis-cli -h "$host" -p "$SENTINEL_PORT" sentinel master rollyard 2>/dev/null | awk '
      NR % 2 { name = $0; next }
      { field[name] = $0 }
      END { if ("ip" in field) print field["config-epoch"], field["ip"], field["num-slaves"] }'
  done
}

has_data() {
  [ -e restore.rdb ] || { [ -e appendonlydir ] && [ ! -e unsynced ]; }
}

while :; do
  views=$(ask_sentinels)
  primary=$(echo "$views" | sort -n | tail -n 1 | cut -d ' ' -f 2)
  if [ "$(echo "$views" | grep -c .)" -lt 2 ]; then
    echo "waiting for two of the three Sentinels to answer"
  elif [ "$primary" != "$OWN_HOST" ] || has_data; then
    break
  elif [ "$(echo "$views" | grep -c ' 0$')" -eq 3 ]; then
    # No Sentinel has ever seen a replica, so this is the first start.
    break
  else
    # As the primary, it would have its replicas drop their data too.
    echo "this node has no data: waiting for the Sentinels to promote another, or for all three on a first start"
  fi
  sleep 1
done

replication="port $REDIS_PORT
replica-announce-ip $OWN_HOST
min-replicas-to-write 1
repl-backlog-size 16mb"

if [ "$primary" = "$OWN_HOST" ]; then
  rm -f unsynced
else
  replication="$replication
replicaof $primary $REDIS_PORT"
fi

# A replica that has never had the data must not be promoted, which is what priority 0 means.
if [ "$primary" != "$OWN_HOST" ] && ! has_data; then
  touch unsynced
  replication="$replication
replica-priority 0"
  (
    cli="redis-cli -h ${LOCAL_HOST:-127.0.0.1} -p $REDIS_PORT"
    until $cli info replication 2>/dev/null | grep -q master_link_status:up; do
      kill -0 $$
      sleep 1
    done
    rm unsynced
    $cli config set replica-priority 100
  ) &
fi
