# Written by `fedsim deploy compose`. Start it with `docker compose up`.
name: fedsim

x-fedsim: &fedsim
  image: fedsim-image
  pull_policy: never
  labels: {fedsim.plan: "lesions"} # Another plan has other keys, so all must start anew.
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-health: &health
  interval: 10s
  timeout: 20s
  start_period: 10m

x-store: &store
  FEDSIM_DATABASE_URL: postgresql+psycopg://fedsim@/fedsim?host=/socket
  HF_HUB_OFFLINE: "1"

x-hospital: &hospital
  <<: *fedsim
  command: [fedsim, site, serve, /kit]
  environment: {HF_HUB_OFFLINE: "1"}
  networks: [fleet]
  restart: unless-stopped
  depends_on:
    superlink: {condition: service_healthy}
  healthcheck:
    <<: *health
    test: find /kit/state/alive -mmin -1 | grep -q .

services:
  # Once: the weights, the certificates, and each hospital's kit.
  prepare:
    <<: *fedsim
    build:
      context: .
      args: {SITES: 7}
    command: [python, -m, server.deploy.container, prepare, lesions]
    networks: [outside]
    volumes:
      - server:/server
      - weights:/weights
      - hospital-larkmoor.data:/sites/1/data
      - hospital-larkmoor.kit:/sites/1/kit
      - hospital-brindlewick.data:/sites/2/data
      - hospital-brindlewick.kit:/sites/2/kit
      - hospital-tollowmere.data:/sites/3/data
      - hospital-tollowmere.kit:/sites/3/kit
      - hospital-fennick-isle.data:/sites/4/data
      - hospital-fennick-isle.kit:/sites/4/kit
      - hospital-oxenhollow.data:/sites/5/data
      - hospital-oxenhollow.kit:/sites/5/kit
      - hospital-quillhaven.data:/sites/6/data
      - hospital-quillhaven.kit:/sites/6/kit
      - hospital-marrowgate.data:/sites/7/data
      - hospital-marrowgate.kit:/sites/7/kit

  # Reached through a socket in a volume, so it needs no network and no password.
  database:
    image: postgres:17-bookworm
    user: postgres
    network_mode: none
    restart: unless-stopped
    environment: {POSTGRES_USER: fedsim, POSTGRES_HOST_AUTH_METHOD: trust}
    volumes:
      - database:/var/lib/postgresql/data
      - socket:/var/run/postgresql
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, fedsim]

  # Hospitals reach only its fleet routes, over TLS and with their keys.
  superlink:
    <<: *fedsim
    command: [fedsim, deploy, serve, /server]
    environment: *store
    networks: [fleet]
    restart: unless-stopped
    volumes:
      - server:/server
      - results:/results
      - socket:/socket
    depends_on:
      prepare: {condition: service_completed_successfully}
      database: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: find /server/state/alive -mmin -1 | grep -q .

  # Starts the run, or resumes it, or prints it if it is finished.
  run:
    <<: *fedsim
    command: [python, -m, server.deploy.container, run]
    environment: *store
    network_mode: service:superlink # The control API listens on its loopback alone.
    restart: on-failure:3
    volumes:
      - server:/server:ro
      - results:/results
      - socket:/socket
    depends_on:
      superlink: {condition: service_healthy}
      hospital-larkmoor: {condition: service_healthy}
      hospital-brindlewick: {condition: service_healthy}
      hospital-tollowmere: {condition: service_healthy}
      hospital-fennick-isle: {condition: service_healthy}
      hospital-oxenhollow: {condition: service_healthy}
      hospital-quillhaven: {condition: service_healthy}
      hospital-marrowgate: {condition: service_healthy}

  dashboard:
    <<: *fedsim
    command: [fedsim, dashboard, --address, 0.0.0.0]
    environment: *store
    networks: [outside]
    ports: ["127.0.0.1:8501:8501"]
    restart: unless-stopped
    volumes:
      - results:/results
      - socket:/socket
      - weights:/weights:ro
    depends_on:
      prepare: {condition: service_completed_successfully}
      database: {condition: service_healthy}
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8501);
          c.request('GET', '/_stcore/health'); exit(c.getresponse().status != 200)

  # The hospitals take turns through a lock in `turns`, so one model is in memory at a time.
  hospital-larkmoor:
    <<: *hospital
    volumes:
      - hospital-larkmoor.data:/data:ro
      - hospital-larkmoor.kit:/kit
      - weights:/weights:ro
      - turns:/turns

  hospital-brindlewick:
    <<: *hospital
    volumes:
      - hospital-brindlewick.data:/data:ro
      - hospital-brindlewick.kit:/kit
      - weights:/weights:ro
      - turns:/turns

  hospital-tollowmere:
    <<: *hospital
    volumes:
      - hospital-tollowmere.data:/data:ro
      - hospital-tollowmere.kit:/kit
      - weights:/weights:ro
      - turns:/turns

  hospital-fennick-isle:
    <<: *hospital
    volumes:
      - hospital-fennick-isle.data:/data:ro
      - hospital-fennick-isle.kit:/kit
      - weights:/weights:ro
      - turns:/turns

  hospital-oxenhollow:
    <<: *hospital
    volumes:
      - hospital-oxenhollow.data:/data:ro
      - hospital-oxenhollow.kit:/kit
      - weights:/weights:ro
      - turns:/turns

  hospital-quillhaven:
    <<: *hospital
    volumes:
      - hospital-quillhaven.data:/data:ro
      - hospital-quillhaven.kit:/kit
      - weights:/weights:ro
      - turns:/turns

  hospital-marrowgate:
    <<: *hospital
    volumes:
      - hospital-marrowgate.data:/data:ro
      - hospital-marrowgate.kit:/kit
      - weights:/weights:ro
      - turns:/turns

networks:
  fleet: {internal: true}
  outside:

volumes:
  database:
  results:
  server:
  socket:
  turns:
  weights:
  hospital-larkmoor.data:
  hospital-larkmoor.kit:
  hospital-brindlewick.data:
  hospital-brindlewick.kit:
  hospital-tollowmere.data:
  hospital-tollowmere.kit:
  hospital-fennick-isle.data:
  hospital-fennick-isle.kit:
  hospital-oxenhollow.data:
  hospital-oxenhollow.kit:
  hospital-quillhaven.data:
  hospital-quillhaven.kit:
  hospital-marrowgate.data:
  hospital-marrowgate.kit:
