#!/bin/sh
# The primary is ready, and so is a replica that is in sync: a rolling update waits for that.
if redis-cli info replication | grep -qE '^(role:master|master_link_status:up)'; then
  redis-cli ping | grep -x PONG
  exit
fi
# A StatefulSet makes a pod only once those before it are ready, and this one may be waiting for a later one.
for host in ${HOSTS#*"$OWN_HOST"}; do
  timeout 2 redis-cli -h "$host" -p "$SENTINEL_PORT" ping | grep -x PONG || exit 0
done
exit 1
