#!/usr/bin/env bash
# Run a command against a Docker engine of its own, on a machine that can pull no image:
#
#     sudo tests/server/deploy/stand_in_engine.sh FOLDER make test-compose
#
# The engine lives in a network namespace with no way out. Debian's Python and PostgreSQL stand in
# for the official images, under their names, and packages come from a folder of wheels. FOLDER
# (about 20 GB) keeps all that for the next call. It needs Debian 12 with docker.io, iptables,
# iproute2 and debootstrap, and Docker Compose. PYTHON may name the Python 3.11 that fetches them.
set -euo pipefail
folder=$(realpath "$1")
shift
root=$(realpath "$(dirname "$0")/../../..")

if [[ -z ${IN_NAMESPACE:-} ]]; then
    "${PYTHON:-$root/.venv/bin/python}" -m pip download --quiet --dest "$folder/wheels" \
        --constraint "$root/constraints.txt" "$root[postgres]" hatchling uv
    for system in python3-venv postgresql; do
        [[ -d $folder/$system ]] && continue
        rm -rf "$folder/partial"
        debootstrap --variant=minbase --include="$system" bookworm "$folder/partial" >/dev/null
        mv "$folder/partial" "$folder/$system"
    done
    IN_NAMESPACE=1 exec unshare --net --mount "$0" "$folder" "$@"
fi

ip link set lo up
bridge=172.17.0.1
wheels=http://$bridge:8099
export DOCKER_HOST=unix://$folder/docker.sock DOCKER_BUILDKIT=0
dockerd --host "$DOCKER_HOST" --data-root "$folder/data" --exec-root "$folder/run" \
    --bip "$bridge/16" --pidfile "$folder/docker.pid" 2>"$folder/dockerd.log" &
python3 -m http.server --directory "$folder/wheels" 8099 &>/dev/null &
trap 'kill $(jobs -p); wait' EXIT
for _ in $(seq 120); do docker info &>/dev/null && break || sleep 1; done

import() {
    local system=$1 image=$2
    shift 2
    docker image inspect "$image" &>/dev/null ||
        tar -C "$folder/$system" -c . | docker import "${@/#/--change=}" - "$image"
}

system=$folder/python3-venv
ln -sf /usr/bin/python3 "$system/usr/local/bin/python"
mkdir -p "$system/etc/uv"
printf 'no-index = true\nfind-links = ["%s"]\n' "$wheels" >"$system/etc/uv/uv.toml"
import python3-venv python:3.11-slim-bookworm "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin" \
    "ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=$wheels PIP_TRUSTED_HOST=${wheels#http://}" \
    ${OMP_NUM_THREADS:+"ENV OMP_NUM_THREADS=$OMP_NUM_THREADS"}

system=$folder/postgresql
chroot "$system" install -d -o postgres -g postgres -m 700 /var/lib/postgresql/data
cat >"$system/usr/local/bin/entrypoint" <<'END'
#!/bin/sh -e
if [ ! -f "$PGDATA/PG_VERSION" ]; then
    initdb --encoding UTF8 --auth "$POSTGRES_HOST_AUTH_METHOD" --username "$POSTGRES_USER"
    echo "CREATE DATABASE $POSTGRES_USER" | postgres --single postgres
fi
exec postgres
END
chmod +x "$system/usr/local/bin/entrypoint"
import postgresql postgres:17-bookworm 'ENTRYPOINT ["entrypoint"]' \
    "ENV PATH=/usr/local/bin:/usr/bin:/usr/lib/postgresql/15/bin PGDATA=/var/lib/postgresql/data"

"$@"
