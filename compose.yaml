# Written by `fedsim deploy compose`. Start it with `docker compose up`.
#
#   prepare     Once: the weights, the certificates, and each hospital's kit.
#   database    Reached through a socket in a volume, so it needs no network and no password.
#   superlink   Hospitals reach only its fleet routes, over TLS and with their keys.
#   run         Starts the run, or resumes it, or prints it if it is finished. It shares the
#               SuperLink's network, as the control API listens on its loopback alone.
#   dashboard   At http://127.0.0.1:8501.
#   hospital-*  They take turns through a lock in `turns`, so one model is in memory at a time.
#
# Another plan has other keys, so all must start anew. The label fedsim.plan sees to that.
name: fedsim

services:
  prepare:
    command: [python, -m, server.deploy.container, prepare, lesions]
    build:
      context: .
      args: {SITES: 7}
    networks: [outside]
    volumes: ['server:/server', 'weights:/weights', 'hospital-larkmoor.data:/sites/1/data',
      'hospital-larkmoor.kit:/sites/1/kit', 'hospital-brindlewick.data:/sites/2/data',
      'hospital-brindlewick.kit:/sites/2/kit', 'hospital-tollowmere.data:/sites/3/data',
      'hospital-tollowmere.kit:/sites/3/kit', 'hospital-fennick-isle.data:/sites/4/data',
      'hospital-fennick-isle.kit:/sites/4/kit', 'hospital-oxenhollow.data:/sites/5/data',
      'hospital-oxenhollow.kit:/sites/5/kit', 'hospital-quillhaven.data:/sites/6/data',
      'hospital-quillhaven.kit:/sites/6/kit', 'hospital-marrowgate.data:/sites/7/data',
      'hospital-marrowgate.kit:/sites/7/kit']
    image: fedsim-image
    pull_policy: never
    labels: [fedsim.plan=lesions]
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']

  database:
    image: postgres:17-bookworm
    user: postgres
    network_mode: none
    restart: unless-stopped
    environment: {POSTGRES_USER: fedsim, POSTGRES_HOST_AUTH_METHOD: trust}
    volumes: ['database:/var/lib/postgresql/data', 'socket:/var/run/postgresql']
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, fedsim]
      interval: 10s
      timeout: 20s
      start_period: 10m

  superlink:
    command: [fedsim, deploy, serve, /server]
    environment: {FEDSIM_DATABASE_URL: 'postgresql+psycopg://fedsim@/fedsim?host=/socket',
      HF_HUB_OFFLINE: '1'}
    networks: [fleet]
    restart: unless-stopped
    depends_on:
      prepare: {condition: service_completed_successfully}
      database: {condition: service_healthy}
    healthcheck: {test: find /server/state/alive -mmin -1 | grep -q ., interval: 10s,
      timeout: 20s, start_period: 10m}
    volumes: ['server:/server', 'results:/results', 'socket:/socket']
    image: fedsim-image
    pull_policy: never
    labels: [fedsim.plan=lesions]
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']

  run:
    command: [python, -m, server.deploy.container, run]
    environment: {FEDSIM_DATABASE_URL: 'postgresql+psycopg://fedsim@/fedsim?host=/socket',
      HF_HUB_OFFLINE: '1'}
    network_mode: service:superlink
    restart: on-failure:3
    depends_on:
      superlink: {condition: service_healthy}
      hospital-larkmoor: {condition: service_healthy}
      hospital-brindlewick: {condition: service_healthy}
      hospital-tollowmere: {condition: service_healthy}
      hospital-fennick-isle: {condition: service_healthy}
      hospital-oxenhollow: {condition: service_healthy}
      hospital-quillhaven: {condition: service_healthy}
      hospital-marrowgate: {condition: service_healthy}
    volumes: ['server:/server:ro', 'results:/results', 'socket:/socket']
    image: fedsim-image
    pull_policy: never
    labels: [fedsim.plan=lesions]
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']

  dashboard:
    command: [fedsim, dashboard, --address, 0.0.0.0]
    environment: {FEDSIM_DATABASE_URL: 'postgresql+psycopg://fedsim@/fedsim?host=/socket',
      HF_HUB_OFFLINE: '1'}
    networks: [outside]
    ports: ['127.0.0.1:8501:8501']
    restart: unless-stopped
    depends_on:
      prepare: {condition: service_completed_successfully}
      database: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, 'import http.client as h; c = h.HTTPConnection(''127.0.0.1'',
          8501); c.request(''GET'', ''/_stcore/health''); exit(c.getresponse().status
          != 200)']
      interval: 10s
      timeout: 20s
      start_period: 10m
    volumes: ['results:/results', 'socket:/socket', 'weights:/weights:ro']
    image: fedsim-image
    pull_policy: never
    labels: [fedsim.plan=lesions]
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']

  hospital-larkmoor:
    command: [fedsim, site, serve, /kit]
    environment: {HF_HUB_OFFLINE: '1'}
    networks: [fleet]
    restart: unless-stopped
    depends_on:
      superlink: {condition: service_healthy}
    healthcheck: {test: find /kit/state/alive -mmin -1 | grep -q ., interval: 10s,
      timeout: 20s, start_period: 10m}
    volumes: ['hospital-larkmoor.data:/data:ro', 'hospital-larkmoor.kit:/kit', 'weights:/weights:ro',
      'turns:/turns']
    image: fedsim-image
    pull_policy: never
    labels: [fedsim.plan=lesions]
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']

  hospital-brindlewick:
    command: [fedsim, site, serve, /kit]
    environment: {HF_HUB_OFFLINE: '1'}
    networks: [fleet]
    restart: unless-stopped
    depends_on:
      superlink: {condition: service_healthy}
    healthcheck: {test: find /kit/state/alive -mmin -1 | grep -q ., interval: 10s,
      timeout: 20s, start_period: 10m}
    volumes: ['hospital-brindlewick.data:/data:ro', 'hospital-brindlewick.kit:/kit',
      'weights:/weights:ro', 'turns:/turns']
    image: fedsim-image
    pull_policy: never
    labels: [fedsim.plan=lesions]
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']

  hospital-tollowmere:
    command: [fedsim, site, serve, /kit]
    environment: {HF_HUB_OFFLINE: '1'}
    networks: [fleet]
    restart: unless-stopped
    depends_on:
      superlink: {condition: service_healthy}
    healthcheck: {test: find /kit/state/alive -mmin -1 | grep -q ., interval: 10s,
      timeout: 20s, start_period: 10m}
    volumes: ['hospital-tollowmere.data:/data:ro', 'hospital-tollowmere.kit:/kit',
      'weights:/weights:ro', 'turns:/turns']
    image: fedsim-image
    pull_policy: never
    labels: [fedsim.plan=lesions]
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']

  hospital-fennick-isle:
    command: [fedsim, site, serve, /kit]
    environment: {HF_HUB_OFFLINE: '1'}
    networks: [fleet]
    restart: unless-stopped
    depends_on:
      superlink: {condition: service_healthy}
    healthcheck: {test: find /kit/state/alive -mmin -1 | grep -q ., interval: 10s,
      timeout: 20s, start_period: 10m}
    volumes: ['hospital-fennick-isle.data:/data:ro', 'hospital-fennick-isle.kit:/kit',
      'weights:/weights:ro', 'turns:/turns']
    image: fedsim-image
    pull_policy: never
    labels: [fedsim.plan=lesions]
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']

  hospital-oxenhollow:
    command: [fedsim, site, serve, /kit]
    environment: {HF_HUB_OFFLINE: '1'}
    networks: [fleet]
    restart: unless-stopped
    depends_on:
      superlink: {condition: service_healthy}
    healthcheck: {test: find /kit/state/alive -mmin -1 | grep -q ., interval: 10s,
      timeout: 20s, start_period: 10m}
    volumes: ['hospital-oxenhollow.data:/data:ro', 'hospital-oxenhollow.kit:/kit',
      'weights:/weights:ro', 'turns:/turns']
    image: fedsim-image
    pull_policy: never
    labels: [fedsim.plan=lesions]
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']

  hospital-quillhaven:
    command: [fedsim, site, serve, /kit]
    environment: {HF_HUB_OFFLINE: '1'}
    networks: [fleet]
    restart: unless-stopped
    depends_on:
      superlink: {condition: service_healthy}
    healthcheck: {test: find /kit/state/alive -mmin -1 | grep -q ., interval: 10s,
      timeout: 20s, start_period: 10m}
    volumes: ['hospital-quillhaven.data:/data:ro', 'hospital-quillhaven.kit:/kit',
      'weights:/weights:ro', 'turns:/turns']
    image: fedsim-image
    pull_policy: never
    labels: [fedsim.plan=lesions]
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']

  hospital-marrowgate:
    command: [fedsim, site, serve, /kit]
    environment: {HF_HUB_OFFLINE: '1'}
    networks: [fleet]
    restart: unless-stopped
    depends_on:
      superlink: {condition: service_healthy}
    healthcheck: {test: find /kit/state/alive -mmin -1 | grep -q ., interval: 10s,
      timeout: 20s, start_period: 10m}
    volumes: ['hospital-marrowgate.data:/data:ro', 'hospital-marrowgate.kit:/kit',
      'weights:/weights:ro', 'turns:/turns']
    image: fedsim-image
    pull_policy: never
    labels: [fedsim.plan=lesions]
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']

networks:
  fleet: {internal: true}
  outside: {}

volumes:
  database: {}
  results: {}
  server: {}
  socket: {}
  turns: {}
  weights: {}
  hospital-larkmoor.data: {}
  hospital-larkmoor.kit: {}
  hospital-brindlewick.data: {}
  hospital-brindlewick.kit: {}
  hospital-tollowmere.data: {}
  hospital-tollowmere.kit: {}
  hospital-fennick-isle.data: {}
  hospital-fennick-isle.kit: {}
  hospital-oxenhollow.data: {}
  hospital-oxenhollow.kit: {}
  hospital-quillhaven.data: {}
  hospital-quillhaven.kit: {}
  hospital-marrowgate.data: {}
  hospital-marrowgate.kit: {}
