#!/bin/bash
# The agent and verifier of tests/chaos/agent.py, without model calls or crashes, at a fraction of an interpreter's cost.
trap '' PIPE
address=${ROLLYARD_URL#http://} run=$SRANDOM started=$EPOCHREALTIME

field() { [[ $ROLLYARD_INPUT =~ \"$1\":\ ?([^,\}]*) ]] && echo "${BASH_REMATCH[1]}"; }

# Prints the reply's status.
post() {
  exec 3<>"/dev/tcp/${address/://}" || return
  printf 'POST /v1/attempt/steps HTTP/1.1\r\nHost: %s\r\nAuthorization: Bearer %s\r\n' "$address" "$ROLLYARD_TOKEN" >&3
  printf 'Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s' "${#1}" "$1" >&3
  read -r -t 10 _ status _ <&3 && echo "$status"
}

if [[ $ROLLYARD_INPUT == *'"task"'* ]]; then
  reward=$(($(field n) * 1000000 + ROLLYARD_SAMPLE * 15625))e-6
  echo "{\"reward\": $reward, \"metrics\": {\"scored_run\": $(field run)}}" >"$ROLLYARD_RESULT_FILE"
  exit
fi

by="{\"rollout\": \"$ROLLYARD_ROLLOUT_ID\", \"stage\": \"agent\", \"attempt\": $ROLLYARD_ATTEMPT, \"run\": $run}"
for ((index = 0; index < $(field steps); index++)); do
  step="{\"kind\": \"event\", \"name\": \"chaos\", \"data\": {\"by\": $by, \"index\": $index}}"
  while true; do
    sent=$EPOCHREALTIME
    status=$(post "{\"id\": \"$run-$index\", \"steps\": [$step]}" 2>/dev/null)
    case $status in
      2*) break ;;
      4*) echo "a step was refused with $status"; exit 1 ;;
    esac
    sleep 0.5
  done
  note="{\"chaos\": $by, \"started\": $started, \"sent\": $sent, \"step\": $index}"
  notes+="${note//\"/\\\"}\\n"
  echo "$note"
  ((index)) || sleep "$(field seconds)"
done
# A log can go with its pod, so the output repeats the notes.
echo "{\"output\": {\"run\": $run, \"notes\": \"$notes\"}}" >"$ROLLYARD_RESULT_FILE"
